"""Runs a trained model, for evaluation and for prediction."""
