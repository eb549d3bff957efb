"""The CPU back end's Numba kernels, imported only on a miss in the code cache.

A factory takes the parameters to specialize for, and returns a function of four integers. Unless it
says otherwise, they are `(arguments, start, stop, scratch)`: the address of a struct, a range of
tasks, and the thread's scratch memory. Kernels use raw addresses, do not allocate and cannot raise.
"""
