"""The safetensors format: a 64-bit length, a JSON header of that length, and the tensor data."""
