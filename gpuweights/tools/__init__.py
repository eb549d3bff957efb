"""The implementations of the commands. They return records, and print nothing."""
