"""Converts image sources to TFRecord shards, and opens shards for reading."""
