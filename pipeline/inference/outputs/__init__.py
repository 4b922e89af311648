"""The files that `predict` writes."""
