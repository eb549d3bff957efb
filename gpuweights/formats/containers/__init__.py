"""Parsers of container formats that several weight formats are built on."""
