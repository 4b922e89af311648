"""Readers that turn a source layout into a list of examples."""
