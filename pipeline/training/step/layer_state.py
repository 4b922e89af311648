"""The non-trainable weights that layers update during training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from image_models.build import list_layers

BATCH_NORM_DECAY = 0.9


class LayerState:
    """Lists the `variables` that the step averages over replicas, and over time with `decays`."""

    def __init__(self, model: keras.Model) -> None:
        entries: dict[int, tuple[Any, float]] = {}
        self._momenta: list[tuple[keras.Layer, float]] = []
        self._call_count = 0
        for layer in list_layers(model):
            if not layer.trainable:
                continue
            if is_batch_norm := isinstance(layer, keras.layers.BatchNormalization):
                self._momenta.append((layer, layer.momentum))
            nested_ids = {id(weight) for child in list_layers(layer) for weight in child.weights}
            for weight in layer.non_trainable_weights:
                if weight.dtype == "float32" and id(weight) not in nested_ids:
                    entries[id(weight)] = (weight, BATCH_NORM_DECAY if is_batch_norm else 0.0)
        self.variables = [variable for variable, _ in entries.values()]
        self.decays = [decay for _, decay in entries.values()]

    @contextmanager
    def report_batch_statistics(self) -> Iterator[None]:
        """While this is active, BatchNorm's new moving statistics are the batch's own."""
        self._call_count += 1  # The traces of several replicas may interleave.
        for layer, _ in self._momenta:
            layer.momentum = 0.0
        try:
            yield
        finally:
            self._call_count -= 1
            for layer, momentum in () if self._call_count else self._momenta:
                layer.momentum = momentum
