"""What the pod reader and the TensorFlow engine share in building graphs."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

T = TypeVar("T")


def without_autograph(function: Callable[..., T]) -> Callable[..., T]:
    """AutoGraph's rewriting is not needed here, and would add seconds to the start."""
    unconverted: Callable[..., T] = tf.autograph.experimental.do_not_convert(function)
    return unconverted
