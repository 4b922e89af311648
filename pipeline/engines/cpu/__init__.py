"""Faster CPU kernels for the TensorFlow engine."""
