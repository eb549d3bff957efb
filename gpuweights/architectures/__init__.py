"""Graphs and tensor shapes of known networks, for weight files that store neither."""
