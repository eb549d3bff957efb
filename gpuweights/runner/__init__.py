"""Loads a model, prepares its weights on a back end, and runs its plans."""
