"""Classification networks, one module per family. Each lists its rows of the registry."""
