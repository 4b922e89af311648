"""Computes and writes report.html. `pipeline.reporting` renders its parts."""
