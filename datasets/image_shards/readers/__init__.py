"""Reads examples from shards by offset, with no framework."""
