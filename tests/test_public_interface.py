"""The Python names, commands, flags and values that the documentation shows, also that of 0.1.0."""

import csv
import json
import logging
import subprocess
import sys
from re import search
from runpy import run_module

import numpy as np
import pytest
from PIL import Image

import shardline
from shardline.__main__ import COMMANDS
from tests.pipeline.helpers import LINEAR_MODEL

RECIPES = "fashion_mnist_quick fashion_mnist_classic fashion_mnist cifar10_94 cifar10_95 flowers"
MODELS = "quicknet_tiny quicknet quicknet_medium quicknet_large cnn resnet18 resnet50 mobilenet_v2"
# A flag is followed by its documented values, if it is an enumeration.
COMMAND_FLAGS = {
    "pipeline.train": """data output dry_run tpu backend max_devices precision simulate recipe model
        backbone pretrained optimizer schedule=linear,cosine warmup epochs augment
        steps_per_epoch label_smoothing weight_averaging balance_classes metric patience max_minutes
        init_from image_size fold folds profile checkpoint_every resume_from batch_size seed
        steps_per_execution image_key label_key id_key label_base""",
    "pipeline.evaluate": "run data split",
    "pipeline.predict": """run data output probabilities sample_submission
        test_augment=flip,flip_shift""",
    "pipeline.export": "run output",
    "tools.make_tfrecords": """source output labels masks id_column label_column label_separator
        group_column mask_void run_order=rows,columns image_size resize=crop,pad,stretch
        encoding=compressed on_bad_image=skip validation_fraction folds seed runner beam_option""",
    "tools.describe": "data verify preview json image_key label_key id_key label_base",
    "tools.kaggle_bridge": "dataset competition publish",
    "tools.doctor": "",
}
TRAIN_ARGUMENTS = [
    *(f"--recipe={name}" for name in RECIPES.split()),
    *(f"--model={name}" for name in MODELS.split()),
    *(f"--optimizer={name}" for name in ("muon", "adamw", "sgd")),
    "--augment=none",
    "--augment=flip,shift,scale,colour,cutout,mixup,cutmix",
    *(f"--metric={name}" for name in ("accuracy", "auc", "macro_f1", "quadratic_kappa", "loss")),
    "--tpu=auto",
    "--tpu=none",
    "--backend=auto",
    "--simulate=v3-8",
]
SEGMENTATION_ARGUMENTS = [
    "--recipe=camvid",
    "--model=unet --backbone=resnet18 --metric=mean_iou",
    "--model=unet --backbone=mobilenet_v2",
    "--model=deeplabv3plus --backbone=resnet50",
]

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run_main(module, *arguments):
        monkeypatch.setattr("sys.argv", [module, *arguments])
        with pytest.raises(SystemExit) as exit_info:
            run_module(module, run_name="__main__")
        assert not exit_info.value.code
        return capsys.readouterr().out

    return run_main


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for index in range(20):
        image = Image.effect_noise((32, 32), 60)
        files = {f"classes/{'ab'[index % 2]}": image, "segmentation/images": image}
        files["segmentation/masks"] = image.point(lambda value: 255 * (value > 128))
        for directory, content in files.items():
            (root / directory).mkdir(parents=True, exist_ok=True)
            content.save(root / directory / f"{index}.png")
    return root


@pytest.mark.parametrize("module", COMMAND_FLAGS)
def test_command_lists_documented_flags(module, run_command):
    text = run_command(module, "--help")
    assert text
    for flag in COMMAND_FLAGS[module].split():
        name, _, values = flag.partition("=")
        assert (match := search(rf"--(?:\[no\])?{name}:\s*(?:<(.*?)>)?", text)), name
        if values:
            assert set(values.split(",")) <= set(match[1].split("|"))


@pytest.mark.parametrize("arguments", TRAIN_ARGUMENTS + SEGMENTATION_ARGUMENTS)
def test_train_accepts_documented_values(arguments, sources, run_command):
    data = sources / ("classes" if arguments in TRAIN_ARGUMENTS else "segmentation")
    plan = run_command("pipeline.train", f"--data={data}", "--dry_run", *arguments.split())
    assert '"model"' in plan


def test_released_functions_and_commands_run(sources, tmp_path, monkeypatch, run_command):
    import keras

    from image_shards.convert import convert
    from pipeline.runs import load_model
    from pipeline.train import train

    monkeypatch.chdir(tmp_path)
    source = str(sources / "classes")
    assert convert(source=source, output="converted") == "converted"
    assert "a, b" in run_command("tools.make_tfrecords", f"--source={source}", "--output=shards")
    description = run_command("tools.describe", "--data=shards", "--verify", "--json")
    assert json.loads(description)["verified"] == 20

    metrics = train("shards", "run", epochs=2, model=LINEAR_MODEL)
    assert json.loads(run_command("pipeline.train", "--data=shards", "--output=run")) == metrics
    evaluation = json.loads(run_command("pipeline.evaluate", "--run=run", "--data=converted"))
    assert evaluation["loss"] == pytest.approx(metrics["validation"]["loss"])

    flags = ("--run=run", f"--data={source}/a/0.png", "--output=labels.csv", "--probabilities")
    assert run_command("pipeline.predict", *flags) == "labels.csv\n"
    (row,) = csv.DictReader((tmp_path / "labels.csv").read_text().splitlines())
    images = np.asarray(Image.open(f"{source}/a/0.png"))[None, ..., None]
    logits = load_model("run")(images)
    assert float(row["a"]) == pytest.approx(float(keras.ops.softmax(logits)[0, 0]), abs=1e-4)
    run_command("pipeline.export", "--run=run", "--output=model.keras")
    np.testing.assert_allclose(keras.saving.load_model("model.keras")(images), logits, atol=1e-5)


def test_doctor_command_runs(run_command):
    assert "Engine:" in run_command("tools.doctor")


def test_kaggle_bridge_command_runs(run_command, kaggle, gcs, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    kaggle.add_version("bob/pets", files := {"cat/1.png": b"cat"})
    mirror = run_command("tools.kaggle_bridge", "--dataset=bob/pets")
    assert gcs.read_directory(mirror.strip()) == files


@pytest.fixture
def shardline_logger():
    from image_shards.utils.console import logger

    level = logger.level
    yield logging.getLogger("shardline")
    logger.setLevel(level)


def test_shardline_functions_run_silently_at_error_level(
    sources, tmp_path, capfd, shardline_logger
):
    shardline_logger.setLevel(logging.ERROR)
    data = shardline.convert(sources / "classes", tmp_path / "shards")
    assert "a, b" in shardline.describe(data)
    assert next(iter(shardline.load_batches(data, "train", 4)))["image"].shape == (4, 32, 32, 1)
    metrics = shardline.train(data, run := tmp_path / "run", model=LINEAR_MODEL, epochs=2)
    assert shardline.evaluate(run, data)["loss"] == pytest.approx(metrics["validation"]["loss"])
    with open(shardline.predict(run, sources / "classes", tmp_path / "labels.csv")) as file:
        assert len(list(csv.DictReader(file))) == 20
    assert shardline.load_model(run).output_shape == (None, 2)
    assert shardline.export(run, tmp_path / "model.keras") == str(tmp_path / "model.keras")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("level", "is_silent"), [("ERROR", True), ("NOTSET", False)])
def test_level_set_before_the_import_silences_a_new_process(sources, tmp_path, level, is_silent):
    script = f"""
import logging
logging.getLogger("shardline").setLevel(logging.{level})
import shardline
data = shardline.convert({str(sources / "classes")!r}, "shards")
if {is_silent}:
    shardline.train(data, "run", model="cnn", steps=2)
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stdout) == (0, b"")
    assert (process.stderr == b"") == is_silent, process.stderr


def test_console_command_lists_its_commands_and_rejects_others(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["shardline"])
    run_module("shardline", run_name="__main__")
    assert set(COMMANDS) < set(capsys.readouterr().out.split())
    monkeypatch.setattr("sys.argv", ["shardline", "fit"])
    with pytest.raises(SystemExit, match=r"Unknown command 'fit'.*Choose from: convert, "):
        run_module("shardline", run_name="__main__")


def test_builder_example_runs(sources, tmp_path):
    from image_shards.builder import ImageShards

    builder = ImageShards(data_dir=str(tmp_path), source=str(sources / "classes"), image_size=16)
    builder.download_and_prepare()
    assert next(iter(builder.as_dataset(split="train[:10%]")))["image"].shape[:2] == (16, 16)
