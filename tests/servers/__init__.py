"""Fake Cloud Storage and Kaggle servers on loopback, and stubs of the notebook platforms."""
