"""The `.wts` format of tensorrtx: a tensor count, then a line of hex values for each tensor."""
