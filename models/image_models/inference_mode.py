"""Makes inference mode the default of a model's graph, with stock Keras layers only."""

import inspect
import json
from typing import Any

import keras

from image_models.build import list_layers


def pin_inference_mode(model: keras.Model, pin_resizing: bool = False) -> keras.Model:
    """Returns a model with the same layers and weights that runs in inference mode by default.

    Preprocessing layers default to `training=True`, so their calls get `training=False`. Keras
    passes that on to later layers, also in `fit`, so a model without such layers is returned as is.

    Args:
        model: A functional or sequential model.
        pin_resizing: Also pins `Resizing`. It has no training behavior, but Keras before 3.16
            passes its default on to later layers.
    """

    def trains_by_default(layer: keras.Layer) -> bool:
        if isinstance(layer, keras.layers.Resizing) and not pin_resizing:
            return False
        parameter = inspect.signature(layer.call).parameters.get("training")
        return (parameter is not None and parameter.default is True) or any(
            node.arguments.kwargs.get("training") for node in layer._inbound_nodes
        )

    def needs_pin(operation: Any) -> bool:
        return isinstance(operation, keras.Layer) and any(
            map(trains_by_default, [operation, *list_layers(operation)])
        )

    def pin_nested_model(operation: Any) -> Any:
        is_nested = isinstance(operation, keras.Model) and isinstance(operation, keras.Function)
        return pin_inference_mode(operation, pin_resizing) if is_nested else operation

    def call_operation(operation: Any, *args: Any, **kwargs: Any) -> Any:
        return operation(*args, **kwargs | ({"training": False} if needs_pin(operation) else {}))

    if not needs_pin(model):
        return model
    if isinstance(model, keras.Sequential):
        model = keras.Model(model.inputs[0], model.outputs[0], name=model.name)
    return keras.models.clone_model(
        model, clone_function=pin_nested_model, call_function=call_operation
    )


def build_from_json(architecture: bytes) -> keras.Model:
    """Builds a registered model from its `model.json`.

    Keras 3.15 stored each layer's default `training` in the graph, and 3.16 uses a stored value:
    dropout would never run, and BatchNorm after a `Resizing` would always train.
    """

    def remove_training(node: dict[str, Any]) -> dict[str, Any]:
        if "args" in node and "kwargs" in node:
            node["kwargs"].pop("training", None)
        return node

    config = json.loads(architecture, object_hook=remove_training)
    return keras.models.model_from_json(json.dumps(config))
