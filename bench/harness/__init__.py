"""The generated files, timing, result checks and report that both suites share."""
