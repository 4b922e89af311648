"""The plan that --dry_run prints."""

import pytest

from pipeline.config.options import SettingOptions, check_options
from pipeline.config.recipes import list_recipes, read_recipe
from pipeline.train import train
from tests.pipeline import helpers


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"simulate": "v2-8"}, {"replicas": 8, "batch_size": 512, "precision": "bfloat16"}),
        ({"simulate": "v3-8"}, {"batch_size": 1024, "steps_per_execution": 32, "augment": "shift"}),
        ({"simulate": "v5e-256"}, {"accelerator": "TPU v5e-256", "replicas": 256}),
        ({"simulate": "v3-8", "batch_size": 500}, {"batch_size": 512}),
        ({"recipe": "cifar10_94", "epochs": 2}, {"model": "quicknet_medium", "epochs": 2}),
        ({"image_size": 224}, {"model": "dinov2_small", "freeze": True}),
    ],
)
def test_dry_run_returns_the_plan_without_creating_a_directory(
    tmp_path, monkeypatch, options, expected
):
    monkeypatch.chdir(tmp_path)
    if "image_size" in options:
        options = options | {"data": helpers.write_class_directories(tmp_path / "data", train=9)}
    assert expected.items() <= train(dry_run=True, **options).items()
    assert not (tmp_path / "runs").exists()


def test_learning_rate_scales_with_the_rounded_batch_size(capsys):
    small, large = (train(dry_run=True, simulate="v3-8", batch_size=n) for n in (128, 500))
    assert large["learning_rate"] == pytest.approx(2 * small["learning_rate"], rel=0.01)
    assert "Batch 500 is rounded to 512" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("classes", "is_flipped"),
    [
        (helpers.CLASSES, True),
        (("bright", "dark"), True),
        (("cleft", "Upright", "copyright"), True),
        (("2", "5"), False),
        (("turn_left", "stop"), False),
        (("KeepRight", "stop"), False),
        (("turnleft", "turnright"), False),
        (("facing_east", "facing_west"), False),
        (("clockwise", "still"), False),
    ],
)
def test_flip_is_disabled_for_orientation_dependent_classes(tmp_path, classes, is_flipped):
    plan = train(helpers.create_shards(tmp_path, classes=classes, train=8), dry_run=True)
    assert ("flip" in plan["augment"]) == is_flipped


@pytest.mark.parametrize("recipe", list_recipes())
def test_recipe_settings_are_valid(recipe):
    check_options(settings := read_recipe(recipe), SettingOptions)
    assert "model" in settings
