"""The CPU suite. A case is a generator `bench_NAME(files)` that checks a result, then times it."""
