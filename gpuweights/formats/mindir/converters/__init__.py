"""Converters from MindSpore's operators to graph nodes; `registry` collects them."""
