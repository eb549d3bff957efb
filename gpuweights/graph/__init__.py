"""The graph IR: a network as operators over named values, independent of format and device."""
