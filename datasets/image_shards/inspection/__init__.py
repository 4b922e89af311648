"""Describes, verifies and previews a dataset."""
