"""--max_minutes on a fake clock."""

from itertools import count

import numpy as np
from keras import Input, Model, layers, ops

from shardline import convert, train
from tests.pipeline.helpers import write_class_directories


class LearningRateProbe(layers.Layer):
    """Its weight has a constant gradient, so Adam lowers it by the learning rate at each step.

    The weight is the first logit, so the loss of 3 balanced classes rises by a third of that.
    """

    def build(self, shape):
        self.offset = self.add_weight(shape=(), initializer="zeros", regularizer=ops.sum)

    def call(self, logits):
        offset = ops.stop_gradient(ops.convert_to_tensor(self.offset)) - 30
        return 0 * logits + offset * ops.convert_to_tensor([1.0, 0.0, 0.0])


def build_probe(shape, class_count):
    pixels = Input(shape, dtype="uint8")
    logits = layers.GlobalAveragePooling2D()(layers.Rescaling(1.0)(pixels))
    return Model(pixels, LearningRateProbe()(logits))


def test_learning_rate_decays_to_the_end_of_the_shortened_schedule(tmp_path, monkeypatch):
    source = write_class_directories(tmp_path / "source", train=12)
    data = convert(str(source), str(tmp_path / "shards"), validation_fraction=0)
    options = {"model": f"{__name__}:build_probe", "precision": "float32", "augment": "none"}
    options |= {"optimizer": "adamw", "learning_rate": 1.0, "schedule": "cosine", "warmup": 0.0}
    options |= {"batch_size": 12, "steps_per_epoch": 1, "label_smoothing": 0.0}
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", count(0.0, 0.1).__next__)  # 0.1 s for each call.
        metrics = train(data, tmp_path / "run", steps=10**5, max_minutes=1, **options)
    history = np.genfromtxt(tmp_path / "run/history.csv", delimiter=",", names=True)
    learning_rates = 3 * np.diff(history["loss"])
    assert 20 < metrics["steps"] == len(history) < 600
    assert 0.99 < learning_rates[0] < 1.01
    assert 0 < learning_rates[-1] < 0.1
