"""Step counts, early stopping and the options that control a training."""

import time

import numpy as np
import pytest

from image_shards.errors import UserError
from pipeline.data.loader import Loader
from pipeline.runs.model_io import load_model
from pipeline.tasks.metrics import MetricAccumulator
from pipeline.train import train
from pipeline.training import timing
from pipeline.training.step.train_step import TrainStep
from pipeline.types import TrainingInput
from tests.pipeline import helpers


def test_init_from_loads_weights_at_another_image_size(finished_run, shards, tmp_path):
    metrics = train(
        shards, tmp_path, init_from=finished_run, image_size=8, steps=1, learning_rate=1e-9
    )
    assert load_model(tmp_path).input_shape == (None, 8, 8, 3)
    old, new = helpers.read_weights(finished_run), helpers.read_weights(tmp_path)
    assert all(np.allclose(old[name], new[name], atol=1e-6) for name in old if "conv2d" in name)
    assert metrics["steps"] == 1


@pytest.mark.each_engine
@pytest.mark.parametrize("device_count", [1, 8])
def test_train_runs_the_requested_steps_with_one_trace(shards, tmp_path, monkeypatch, device_count):
    calls = {"apply_batch": [], "compute_logits": []}
    for name, batches in calls.items():
        original = getattr(TrainStep, name)
        monkeypatch.setattr(
            TrainStep,
            name,
            lambda self, x, f=original, batches=batches: batches.append(x) or f(self, x),
        )
    options = {"simulate": "v3-8", "max_devices": device_count, "model": helpers.LINEAR_MODEL}
    metrics = train(
        shards, tmp_path, steps=50, steps_per_epoch=40, steps_per_execution=32, **options
    )
    assert (metrics["steps"], metrics["replicas"], metrics["test"]["examples"]) == (
        50,
        device_count,
        21,
    )
    assert [row["step"] for row in helpers.read_history(tmp_path)] == ["40", "50"]
    with np.load(tmp_path / "checkpoints/step-000000050.npz") as checkpoint:
        assert checkpoint["state/2"] == 50  # The optimizer's iteration count.
    # A mirrored strategy trace_count once for each replica.
    trace_count = device_count if helpers.BACKEND == "tensorflow" else 1
    assert (len(calls["apply_batch"]), len(calls["compute_logits"])) == (trace_count, trace_count)
    assert calls["apply_batch"][0]["image"].dtype == np.uint8


@pytest.mark.parametrize("example_count", [1, 63, 65])
def test_split_smaller_than_the_batch_is_repeated(tmp_path, example_count):
    labels = np.arange(example_count + 3) % 3
    images = helpers.create_labeled_images(labels, (12, 12), np.random.default_rng(0))
    data = tmp_path / "arrays.npz"
    np.savez(data, x_train=images[3:], y_train=labels[3:], x_test=images[:3], y_test=labels[:3])
    metrics = train(data, tmp_path / "run", simulate="v3-2", model=helpers.LINEAR_MODEL, epochs=2)
    assert (metrics["batch_size"], metrics["steps"]) == (64, 4 if example_count > 64 else 2)
    assert np.isfinite(metrics["test"]["loss"])


def test_early_stopping_keeps_the_best_epoch(shards, tmp_path, monkeypatch):
    """The validation accuracy is mocked so that epoch 2 is the best."""
    accuracies, compute_metrics = iter([0.1, 0.9, 0.5, 0.4]), MetricAccumulator.compute_metrics
    monkeypatch.setattr(
        MetricAccumulator,
        "compute_metrics",
        lambda self: compute_metrics(self) | {"accuracy": next(accuracies, 0)},
    )
    options = {"model": helpers.LINEAR_MODEL, "precision": "float32", "weight_averaging": 0.9}
    metrics = train(shards, tmp_path, epochs=9, patience=2, balance_classes=True, **options)
    assert (metrics["best_epoch"], len(helpers.read_history(tmp_path))) == (2, 4)
    assert metrics["validation"]["loss"] == pytest.approx(
        float(helpers.read_history(tmp_path)[1]["val_loss"])
    )


def test_time_budget_shortens_the_schedule(shards, tmp_path):
    metrics = train(shards, tmp_path, model=helpers.LINEAR_MODEL, steps=10**7, max_minutes=0.03)
    assert metrics["steps"] < 10**7
    assert int(helpers.read_history(tmp_path)[-1]["step"]) == metrics["steps"]


@pytest.mark.each_engine
def test_input_bound_run_logs_a_warning_and_writes_a_profile(shards, tmp_path, monkeypatch, capsys):
    """The input is delayed by 0.25 s per batch, so the wait has a lower bound on any machine."""

    def create_slow_input(loader, seed, *_, **__):
        def iterate(row_count):
            for batch in loader.iterate_shuffled(row_count, seed):
                time.sleep(0.25)
                yield batch

        return TrainingInput(iterate, 2**30)

    monkeypatch.setattr(Loader, "create_training_input", create_slow_input)
    monkeypatch.setattr(timing, "INPUT_BOUND_FRACTION", 0)
    metrics = train(
        shards, tmp_path, model=helpers.LINEAR_MODEL, steps=12, steps_per_epoch=12, profile=True
    )
    assert metrics["seconds"]["waiting_for_input"] > 1
    assert "starved of input. Put the shards on a faster disk" in capsys.readouterr().err
    assert list((tmp_path / "tensorboard").rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "vgg"}, "Choose from: quicknet_tiny"),
        ({"model": "no_such_module:build"}, "no_such_module"),
        ({"model": "tests.pipeline.helpers:build_per_pixel_model"}, r"logits \(None, 3\)"),
        ({"model": "resnet18", "pretrained": "tests"}, "could not be loaded"),
        ({"epochs": 0}, "at least 1"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"augment": "flip,swirl"}, "'swirl'"),
        ({"metric": "mean_iou"}, "Choose from: accuracy"),
        ({"fold": "first"}, "--fold must be"),
        ({"simulate": "v3-32"}, "--dry_run"),
        ({"pretrained": True}, "must be of type str"),
        ({"folds": 5}, "needs --fold"),
        ({"epoch": 3}, "Unknown option 'epoch'"),
    ],
)
def test_train_rejects_invalid_options_without_creating_output_directory(
    shards, tmp_path, options, message
):
    with pytest.raises(UserError, match=message):
        train(shards, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
