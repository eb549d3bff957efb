"""The Numba toolchain: compiles, caches and links CPU kernels. It contains no kernel."""
