"""The Cloud Storage backend. Its modules import the cloud clients, so import them lazily."""

KAGGLE_MIRROR_PREFIX = "gs://kds-"  # Kaggle's temporary mirrors of datasets.
