"""Benchmarks of speed and memory, as ratios to baselines that are timed in the same run."""
