"""The write path: from a source's examples to a committed dataset."""
