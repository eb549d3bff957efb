"""Compiles a graph to plans for any back end. `pipeline` lists the stages in order."""
