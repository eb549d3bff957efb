"""Functions from a graph to an equivalent graph, which run once for each model."""
