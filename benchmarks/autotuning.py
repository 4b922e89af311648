"""Keeps a `tf.data` stall out of the baselines' timings."""

from typing import Any


def disable_autotuning(dataset: Any) -> Any:
    """Destroying an autotuned iterator blocks until the tuner wakes, at 5.12 s, 10.24 s etc."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
