import json
import platform
import sys

import keras
import numpy as np
import pytest
from sklearn import metrics as reference

from image_shards.errors import DamagedShardError
from pipeline.training.step.train_step import TrainStep
from pipeline.types import TrainingInput
from tests.pipeline import helpers, scenarios

pytestmark = pytest.mark.each_engine


@pytest.fixture(scope="module")
def expected_weights():
    """The same 50 steps, computed in NumPy."""
    kernel, bias = (w.astype(float) for w in scenarios.build_seeded_model(3).get_weights())
    velocities = [0, 0]
    for step, (images, labels) in enumerate(
        zip(*scenarios.create_global_batches().values(), strict=True)
    ):
        rate = 0.01 * min((step + 1) / 6, 1) * (1 + np.cos(np.pi * step / 50)) / 2
        inputs = images.reshape(64, -1) / 128 - 1
        exponentials = np.exp(inputs @ kernel + bias)
        error = (
            exponentials / exponentials.sum(1, keepdims=True) - (0.9 * np.eye(3)[labels] + 0.1 / 3)
        ) / 64
        kernel -= kernel * 0.01 * rate
        for i, (weight, gradient) in enumerate([(kernel, inputs.T @ error), (bias, error.sum(0))]):
            velocities[i] = 0.9 * velocities[i] - rate * gradient
            weight += 0.9 * velocities[i] - rate * gradient
    return np.concatenate([kernel.ravel(), bias])


def check_metrics(example_count, metrics, logits):
    labels, logits = scenarios.create_evaluation_examples(example_count)[1], np.array(logits)
    exponentials = np.exp(logits)
    probabilities, predictions = exponentials / exponentials.sum(1, keepdims=True), logits.argmax(1)
    class_indices = list(range(scenarios.CLASSES))
    classes_with_auc = [c for c in class_indices if 0 < (labels == c).sum() < example_count]
    areas = [reference.roc_auc_score(labels == c, probabilities[:, c]) for c in classes_with_auc]
    kappa = reference.cohen_kappa_score(
        labels, predictions, labels=class_indices, weights="quadratic"
    )
    # The loss is computed in float32, by the function that training uses.
    assert metrics["loss"] == pytest.approx(
        reference.log_loss(labels, probabilities, labels=class_indices), 1e-6
    )
    assert {
        name: x for name, x in metrics.items() if name not in ("per_class", "loss")
    } == pytest.approx(
        {
            "examples": example_count,
            "accuracy": reference.accuracy_score(labels, predictions),
            "top5_accuracy": reference.top_k_accuracy_score(
                labels, probabilities, k=5, labels=class_indices
            ),
            "macro_f1": reference.f1_score(labels, predictions, average="macro"),
            "auc": np.mean(areas) if areas else None,
            "quadratic_kappa": None if np.isnan(kappa) else kappa,
        },
        abs=1e-9,
    )
    table = reference.precision_recall_fscore_support(
        labels, predictions, labels=class_indices, zero_division=0
    )
    per_class = [list(row.values()) for row in metrics["per_class"].values()]
    np.testing.assert_allclose(np.array(per_class).T, table)


@pytest.mark.parametrize(("replica_count", "micro_batch_count"), [(1, 1), (8, 1), (2, 4)])
def test_replicas_and_micro_batches_match_numpy(expected_weights, replica_count, micro_batch_count):
    weights = scenarios.train_weights(helpers.create_engine(replica_count), micro_batch_count)
    np.testing.assert_allclose(weights, expected_weights, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("replica_count", [1, 8])
@pytest.mark.parametrize("example_count", scenarios.SIZES)
def test_metrics_match_scikit_learn(tmp_path, replica_count, example_count):
    check_metrics(
        example_count,
        *scenarios.evaluate_examples(helpers.create_engine(replica_count), tmp_path, example_count),
    )


@pytest.mark.filterwarnings("ignore")
def test_two_hosts_match_one_host(tmp_path, shards):
    expected = scenarios.train_weights(helpers.create_engine(1))
    # TensorFlow uses one CPU device for each worker.
    replica_count = 4 if helpers.BACKEND == "jax" else 2
    for output in helpers.run_on_two_hosts("-m", "tests.pipeline.scenarios", tmp_path, shards):
        results = json.loads(output[output.index('{"replicas"') :])
        assert results["replicas"] == replica_count
        np.testing.assert_allclose(results["weights"], expected, atol=1e-5)
        for example_count in scenarios.SIZES:
            check_metrics(example_count, *results["scores"][str(example_count)])
        run = results["run"]
        assert (run["steps"], run["replicas"], run["test"]["examples"]) == (50, replica_count, 21)
    assert helpers.read_weights(tmp_path / "run-0")
    assert not (tmp_path / "run-1").exists()


@pytest.mark.parametrize("source", ["dropout", "augmentation"])
def test_each_replica_has_its_own_random_stream(source):
    """Identical images are masked at random. If the 8 replicas shared a random stream, the count
    of unmasked images at each pixel would be a multiple of 8."""
    engine = helpers.create_engine(8)
    augment = "cutout" if source == "augmentation" else "none"
    settings = helpers.create_settings(
        batch_size=16,
        warmup=0,
        weight_decay=0,
        label_smoothing=0,
        learning_rate=1.0,
        augment=augment,
    )
    with engine.scope():
        pixels = keras.Input((16, 16, 1), dtype="uint8")
        x = keras.layers.Flatten()(keras.layers.Rescaling(1, -128)(pixels))
        x = keras.layers.Dropout(0.5 if source == "dropout" else 0.0)(x)
        model = keras.Model(pixels, keras.layers.Dense(2, kernel_initializer="zeros")(x))
        train_step = TrainStep(engine, model, helpers.create_task(), settings, 16)
    batches = {"image": np.full((1, 16, 16, 16, 1), 129, np.uint8), "label": np.zeros((1, 16), "i")}
    scenarios.create_trainer(engine, train_step, batches)(1)
    # One Nesterov step moves a weight by 1.9 times its gradient, which is 0.5 / 16 an image.
    dropout_scale = 2 if source == "dropout" else 1
    unmasked_counts = model.get_weights()[0][:, 0] / (1.9 * 0.5 / 16) / dropout_scale
    np.testing.assert_allclose(unmasked_counts, unmasked_counts.round(), atol=1e-3)
    assert (unmasked_counts.round() % 8 != 0).mean() > 0.5


@pytest.mark.parametrize("is_simulated", [False, True])
def test_batch_norm_statistics_are_averaged_over_replicas_without_lag(is_simulated):
    engine = helpers.create_engine(8)
    engine.is_simulated = is_simulated
    with engine.scope():
        pixels = keras.Input((2, 2, 1), dtype="uint8")
        norm = keras.layers.BatchNormalization()
        x = keras.layers.Flatten()(norm(keras.layers.Rescaling(1)(pixels)))
        model = keras.Model(pixels, keras.layers.Dense(2)(x))
        engine.install_kernels(model)
        train_step = TrainStep(engine, model, helpers.create_task(), helpers.create_settings(), 64)
    examples = {
        "image": np.arange(256, dtype=np.uint8).reshape(64, 2, 2, 1),
        "label": np.zeros(64, "i"),
    }
    indices = np.arange(128, dtype="i").reshape(2, 64) % 64
    scenarios.create_trainer(engine, train_step, indices, examples)(2)
    assert norm.moving_mean.numpy() == pytest.approx(127.5)
    # TensorFlow normalizes each replica's 32 values, JAX the batch's 256.
    variance = np.arange(32 if helpers.BACKEND == "tensorflow" else 256).var()
    assert norm.moving_variance.numpy() == pytest.approx(variance, rel=0.04)


@pytest.mark.skipif(helpers.BACKEND != "tensorflow", reason="TensorFlow's kernels")
def test_jit_compiled_gpu_path_matches_numpy(expected_weights):
    engine = helpers.create_engine(2)
    engine.device_type = "GPU"
    np.testing.assert_allclose(scenarios.train_weights(engine), expected_weights, atol=1e-5)


@pytest.mark.skipif(helpers.BACKEND != "tensorflow", reason="TensorFlow's kernels")
@pytest.mark.parametrize("training", [True, False])
def test_fused_batch_norm_equals_the_stock_layer(training):
    engine, rng = helpers.create_engine(1), np.random.default_rng(0)
    model = helpers.build_dropout_model((9, 9, 3), 3)
    model.layers[-3].rate = 0.0
    model.set_weights([rng.uniform(0.1, 1, weight.shape) for weight in model.weights])
    images = rng.integers(0, 256, (16, 9, 9, 3), np.uint8)

    def compute_results():
        def compute_loss(weights):
            state = model.non_trainable_variables
            logits, _ = model.stateless_call(weights, state, images, training=training)
            return keras.ops.sum(keras.ops.sin(logits)), logits

        gradients, logits = engine.compute_gradients(
            compute_loss, [v.value for v in model.trainable_variables]
        )
        return np.concatenate([np.ravel(array) for array in (logits, *gradients)])

    expected = compute_results()
    engine.is_simulated = False
    engine.install_kernels(model)
    assert model.layers[-4].call.func.__name__ == "call_fused_batch_norm"
    np.testing.assert_allclose(compute_results(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(helpers.BACKEND != "jax", reason="JAX only")
@pytest.mark.parametrize("is_resident", [False, True])
def test_compiled_loop_runs_exactly_the_requested_steps(expected_weights, is_resident):
    """Calls of 32 and 18 steps cross chunks of 12, and the last chunk is short."""
    engine = helpers.create_engine(8)
    engine.uses_compiled_loop = True
    weights = scenarios.train_weights(engine, is_resident=is_resident)
    np.testing.assert_allclose(weights, expected_weights, atol=1e-5)


@pytest.mark.skipif(helpers.BACKEND != "tensorflow", reason="TensorFlow only")
@pytest.mark.parametrize(
    ("jobs", "task", "expected"),
    [
        ({"worker": 2}, ("worker", 1), (1, 2)),
        ({"chief": 1, "worker": 2}, ("chief", 0), (0, 3)),
        ({"chief": 1, "worker": 2, "evaluator": 1}, ("worker", 1), (2, 3)),
    ],
)
def test_hosts_are_numbered_chief_first(jobs, task, expected):
    import tensorflow as tf

    from pipeline.engines.tensorflow_engine import get_host_index_and_count

    cluster = tf.train.ClusterSpec({job: ["localhost:1"] * count for job, count in jobs.items()})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, "", *task)
    assert get_host_index_and_count(resolver) == expected


def test_input_error_reaches_the_caller_unchanged():
    def iterate(row_count):
        yield {"image": np.zeros((row_count, 4, 4, 3), "B"), "label": np.zeros(row_count, "i")}
        raise DamagedShardError("train-0", "it is truncated")

    engine = helpers.create_engine(2)
    with engine.scope():
        train_step = TrainStep(
            engine,
            scenarios.build_seeded_model(3),
            helpers.create_task(),
            helpers.create_settings(),
            64,
        )
    train = engine.create_train_function(
        train_step.apply_batch, train_step.variables, TrainingInput(iterate, 2**20), 64, 1
    )
    with pytest.raises(DamagedShardError, match="train-0 is damaged: it is truncated"):
        train(3)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="no oneDNN")
def test_onednn_is_enabled_on_every_x86_cpu(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    script = (
        "from pipeline.engines.factory import import_tensorflow; import_tensorflow(); "
        "from tensorflow.python.util._pywrap_util_port import IsMklEnabled; print(IsMklEnabled())"
    )
    assert helpers.wait_for_output(helpers.start_python("-c", script)) == "True\n"


@pytest.mark.skipif(helpers.BACKEND != "jax", reason="JAX only")
def test_folds_of_different_sizes_share_one_cached_program(tmp_path):
    data = helpers.create_shards(tmp_path, {"folds": 2, "validation_fraction": 0}, train=71)
    flags = (
        f"--data={data}",
        f"--output={tmp_path}/run",
        f"--model={helpers.DROPOUT_MODEL}",
        "--fold=all",
    )
    environment = {"SHARDLINE_CACHE": str(tmp_path / "cache")}
    helpers.wait_for_output(
        helpers.start_python("-m", "pipeline.train", *flags, "--steps=8", env=environment)
    )
    assert len(list(tmp_path.glob("cache/jax/jit_run_steps-*-cache"))) == 1
