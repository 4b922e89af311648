"""The run directory: configuration, checkpoints, weights and history."""

from pipeline.runs.model_io import load_model

__all__ = ["load_model"]
