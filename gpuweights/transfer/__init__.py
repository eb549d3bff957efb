"""Moves tensors from stored bytes to memory, on any device: plan, then execute.

`layout` assigns each tensor an offset, `planning` builds the table of segments, `chunking` splits
it, and `workers` passes the chunks to a back end's `Executor`. `execution` connects them.
"""
