"""A simulated GPU, under the real CuPy. docs/testing.md says what it can and cannot show.

- `nvrtc`: compiles the kernels for real GPUs and reads the compiler's report.
- `kernels`, `include/`, `runtime/`: run the same `.cu` text on the CPU, a fiber for each thread.
- `device` and `bindings`: streams, events and memory that delay work until it is waited for.
"""
