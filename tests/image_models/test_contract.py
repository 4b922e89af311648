"""The contract of every registered model. The TPU graphs are checked with the pipeline."""

import json
from subprocess import PIPE

import keras
import numpy as np
import pytest
from PIL import Image

from image_models.build import build_model, set_precision
from image_models.quicknet import fit_whitening
from image_models.registry import get_model_spec
from pipeline.runs.model_io import load_model
from pipeline.train import train
from tests.image_models.checkpoints import get_small_variant, list_contract_models
from tests.pipeline import helpers

SHAPE = (37, 33)
JAX_INFERENCE_SCRIPT = """
import json, os, sys
os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 2)  # The stderr pipe is never read.
import jax
import numpy as np
from pipeline.runs import load_model
for run_directory, images in map(json.loads, sys.stdin):
    logits = jax.jit(load_model(run_directory))(np.array(images, np.uint8))
    print(json.dumps(np.array(logits).tolist()), flush=True)
"""


@pytest.fixture(scope="module")
def compute_jax_logits(tmp_path_factory):
    """One process serves every model, because starting it takes longer than its work."""
    log = tmp_path_factory.mktemp("jax") / "errors"

    def compute_logits(run_directory, images):
        print(json.dumps([str(run_directory), images.tolist()]), file=process.stdin, flush=True)
        response = process.stdout.readline()
        assert response, log.read_text()
        return json.loads(response)

    with helpers.start_python(
        "-c", JAX_INFERENCE_SCRIPT, log, env={"KERAS_BACKEND": "jax"}, stdin=PIPE
    ) as process:
        yield compute_logits


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    return helpers.create_shards(
        tmp_path_factory.mktemp("photographs"), shape=SHAPE, train=960, test=24
    )


@pytest.fixture(scope="module")
def cityscapes(tmp_path_factory):
    """Road, building and sky in bands, under Cityscapes' names and label ids."""
    directory, rng = tmp_path_factory.mktemp("cityscapes"), np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 4)):
        for index in range(count):
            mask = rng.permutation(3).repeat(13)[: SHAPE[0], None].repeat(SHAPE[1], 1)
            ids = np.array([7, 11, 23], np.uint8)[mask]
            ids[:2] = 0  # Unlabeled.
            for kind, suffix, pixels in (
                ("leftImg8bit", "leftImg8bit", helpers.create_labeled_images(mask, SHAPE, rng)),
                ("gtFine", "gtFine_labelIds", ids),
            ):
                (city := directory / kind / split / "ulm").mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(city / f"ulm_{split}{index:06}_000019_{suffix}.png")
    return directory


def assert_inference_mode(model, images):
    """Returns the logits, which must not depend on the batch, nor change the weights."""
    weights = model.get_weights()
    logits = keras.ops.convert_to_numpy(model(images))
    np.testing.assert_array_equal(model(images, training=False), logits)
    np.testing.assert_allclose(model(images[[0, 0]])[0], logits[0], atol=2e-3, rtol=1e-3)
    np.testing.assert_equal(model.get_weights(), weights)
    return logits


@pytest.mark.parametrize("name", list_contract_models())
def test_model_trains_and_loads_on_both_backends(request, tmp_path, compute_jax_logits, name):
    spec = get_model_spec(name)
    is_per_pixel = spec.is_per_pixel
    model_name = get_small_variant(name, request.getfixturevalue("tmp_path_factory").mktemp(name))
    grayscale = build_model(model_name, (41, 50, 1), 5)
    assert grayscale.input.dtype == "uint8"
    assert grayscale.output_shape == ((None, 41, 50, 5) if is_per_pixel else (None, 5))

    data = request.getfixturevalue("cityscapes" if is_per_pixel else "photographs")
    is_muon = spec.default_optimizer == "muon"
    steps = 12 if is_muon else 30
    learning_rate = None if is_muon else 3e-4 if name.startswith("resnet") else 2e-3
    metrics = train(
        data,
        tmp_path,
        model=model_name,
        pretrained="none",
        steps=steps,
        steps_per_epoch=steps,
        batch_size=48 if name == "mobilenet_v2" else 12,
        learning_rate=learning_rate,
        augment="none",
    )
    assert metrics["validation" if is_per_pixel else "test"]["accuracy"] > 0.75

    images = helpers.create_labeled_images(np.arange(3), SHAPE, np.random.default_rng(1))
    logits = assert_inference_mode(load_model(tmp_path), images)
    np.testing.assert_allclose(compute_jax_logits(tmp_path, images), logits, atol=2e-3, rtol=1e-3)


def test_training_a_branched_network_is_deterministic(cityscapes, tmp_path):
    for run_directory in ("first", "second"):
        train(
            cityscapes,
            tmp_path / run_directory,
            model="deeplabv3plus",
            pretrained="none",
            steps=3,
            batch_size=8,
        )
    first, second = (
        helpers.read_weights(tmp_path / run_directory) for run_directory in ("first", "second")
    )
    np.testing.assert_equal(first, second)


def test_whitening_of_grayscale_saved_as_rgb_is_equal_in_both_precisions():
    """Whitening amplifies the constant color directions, and any rounding error in them."""
    grayscale = np.random.default_rng(0).integers(0, 256, (64, 12, 12, 1), np.uint8)
    model, images = build_model("quicknet_tiny", (12, 12, 3), 2), grayscale.repeat(3, axis=-1)
    fit_whitening(model, images)
    whitening = keras.Model(model.input, model.get_layer("whitening").output)
    expected = np.array(whitening(images))
    set_precision(model, "bfloat16")
    actual = np.array(whitening(images), np.float32)
    assert np.median(expected.std(axis=(0, 1, 2))) == pytest.approx(1, abs=0.3)
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("kind", ["grayscale", "two in color", "solid"])
def test_digits_saved_as_rgb_are_learned(tmp_path, kind):
    """Whitened channels that are constant would make the first gradients explode."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * 15).astype(np.uint8)[..., None].repeat(3, axis=-1)
    if kind == "two in color":
        images[:2, :4, :, 0] = 255
    if kind == "solid":
        images[:] = np.random.default_rng(0).integers(0, 256, (10, 1, 1, 3))[digits.target]
    arrays = {"x_train": images[:1400], "y_train": digits.target[:1400]}
    np.savez(tmp_path / "a.npz", **arrays, x_test=images[1400:], y_test=digits.target[1400:])
    assert train(tmp_path / "a.npz", tmp_path / "run_directory", steps=40)["test"]["accuracy"] > 0.9


def test_pretrained_weights_load_from_a_directory(tmp_path):
    from keras_hub.models import ResNetBackbone

    backbone = ResNetBackbone([64], [7], [64, 128, 256, 512], [2] * 4, [1, 2, 2, 2], "basic_block")
    backbone.save_to_preset(tmp_path)
    model = build_model("unet", (32, 32, 3), 2, "resnet18", str(tmp_path))
    np.testing.assert_equal(model.get_layer("resnet18").get_weights(), backbone.get_weights())
    with pytest.raises(Exception, match="not those of a resnet50"):
        build_model("resnet50", (32, 32, 3), 2, pretrained=str(tmp_path))


def test_pretrained_mobilenet_weights_load_from_a_file(tmp_path):
    reference = keras.applications.MobileNetV2(include_top=False, weights=None)
    reference.save_weights(path := str(tmp_path / "mobilenet.weights.h5"))
    model = build_model("mobilenet_v2", (32, 32, 3), 2, pretrained=path)
    np.testing.assert_equal(model.get_layer("mobilenet_v2").get_weights(), reference.get_weights())
