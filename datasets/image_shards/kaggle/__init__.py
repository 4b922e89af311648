"""Kaggle's datasets: URIs, downloads, Cloud Storage mirrors and uploads."""
