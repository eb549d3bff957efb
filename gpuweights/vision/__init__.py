"""Image files as network inputs and outputs. Each conversion of their pixels is reported."""
