"""Decodes, resizes and compares images and masks. Takes bytes and arrays, never paths."""
