"""The CPU back end: Numba kernels behind a cache of compiled code."""
