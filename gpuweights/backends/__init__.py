"""Back ends turn records into arrays and run primitives. They know encodings, not formats."""
