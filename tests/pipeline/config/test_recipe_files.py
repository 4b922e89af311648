import csv

import numpy as np
import pytest

from image_shards.errors import UserError
from shardline import load_model, train
from tests.pipeline import helpers


def test_recipe_written_by_a_run_repeats_it(shards, tmp_path):
    options = {"model": helpers.LINEAR_MODEL, "epochs": 2, "batch_size": 75, "image_size": "8x12"}
    train(shards, tmp_path / "first", learning_rate=0.5, schedule="linear", warmup=0.0, **options)
    train(shards, tmp_path / "second", recipe=(recipe := tmp_path / "first/recipe.toml"))
    first, second = (load_model(tmp_path / name) for name in ("first", "second"))
    assert second.input_shape == (None, 8, 12, 3)
    np.testing.assert_equal(first.get_weights(), second.get_weights())
    with open(tmp_path / "second/history.csv") as file:
        assert [float(row["learning_rate"]) for row in csv.DictReader(file)] == [0.375, 0.125]
    assert train(shards, dry_run=True, recipe=recipe, steps=7)["steps"] == 7
    recipe.write_text(recipe.read_text().replace("seed = 0", "seed = 1"))
    with pytest.raises(UserError, match="--seed=1, where the run has 0"):
        train(shards, tmp_path / "second", recipe=recipe)


@pytest.mark.parametrize(
    ("text", "message"),
    [("epoch = 3", "Unknown option 'epoch'"), ("epochs: 3", "line 1"), (None, "No such file")],
)
def test_invalid_recipe_file_is_named(shards, tmp_path, text, message):
    if text:
        (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(UserError, match=f"recipe.toml cannot be used: .*{message}"):
        train(shards, dry_run=True, recipe=tmp_path / "recipe.toml")
