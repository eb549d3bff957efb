"""Lists the cases of the CPU suite, in execution order."""

from . import (
    commands,
    loading,
    loading_overhead,
    matconvnet,
    mindir,
    processes,
    running,
    scale,
    sources,
)

CASES = (
    *loading.CASES,
    *loading_overhead.CASES,
    *sources.CASES,
    *processes.CASES,
    *commands.CASES,
    *matconvnet.CASES,
    *mindir.CASES,
    *running.CASES,
    *scale.CASES,
)
