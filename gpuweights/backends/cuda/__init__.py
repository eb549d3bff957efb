"""The CUDA back end: our own raw kernels, with CuPy for memory, streams, events and graphs."""
