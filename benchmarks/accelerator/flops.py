"""The device's matrix-product rate, and a model's operation count."""

import math
from functools import partial
from typing import Any

import jax
import keras
import numpy as np

from benchmarks.timing import time_call

PRODUCTS_PER_TIMING = 10


def measure_matmul_rate(size: int, dtype: str) -> float:
    """Returns the FLOP/s of one local device on square matrices of random values."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda x: x @ x)

    def multiply_repeatedly() -> None:
        jax.block_until_ready([multiply(matrix) for _ in range(PRODUCTS_PER_TIMING)])

    seconds = min(time_call(multiply_repeatedly) for _ in range(4))
    return PRODUCTS_PER_TIMING * 2 * size**3 / seconds


def count_training_flops(model: keras.Model) -> int:
    """Returns three times the convolution and matrix-product FLOPs of one image's forward pass."""
    image = np.zeros((1, *model.input_shape[1:]), np.uint8)
    return 3 * _count_flops(jax.make_jaxpr(partial(model, training=False))(image).jaxpr)


def _count_flops(jaxpr: Any) -> int:
    from jax.extend.core import jaxprs_in_params

    total = 0
    for equation in jaxpr.eqns:
        total += sum(map(_count_flops, jaxprs_in_params(equation.params)))
        if equation.primitive.name == "conv_general_dilated":
            kernel_shape = equation.invars[1].aval.shape
            filter_count = kernel_shape[equation.params["dimension_numbers"].rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * math.prod(kernel_shape) // filter_count
        # Products with an explicit precision implement resizing, and are mostly zeros.
        elif equation.primitive.name == "dot_general" and not equation.params["precision"]:
            axes = equation.params["dimension_numbers"][0][0]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
            total += 2 * equation.outvars[0].aval.size * depth
    return total
