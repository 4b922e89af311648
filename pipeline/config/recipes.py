"""Named sets of options."""

import json
import math
import tomllib
from pathlib import Path
from typing import Any, cast

from image_shards import storage
from image_shards.errors import UserError
from image_shards.utils.validation import check_choice
from pipeline.config.options import SettingOptions, check_options
from pipeline.config.settings import Settings

RECIPE_DIRECTORY = Path(__file__).parent.with_name("recipes")


def list_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def read_recipe(name: str) -> SettingOptions:
    """Reads a bundled recipe, or a file if `name` ends in .toml."""
    if not is_recipe_file(name):
        check_choice("--recipe", name, list_recipes())
        name = str(RECIPE_DIRECTORY / f"{name}.toml")
    try:
        recipe = tomllib.loads(storage.read_bytes(name).decode("utf-8-sig"))
        check_options(recipe, SettingOptions)
    except (OSError, ValueError, UserError) as error:
        raise UserError(f"--recipe={name} cannot be used: {error}") from None
    if "recipe" in recipe:
        raise UserError(f"--recipe={name} names another recipe. Copy that one's keys into it.")
    return cast(SettingOptions, recipe)


def is_recipe_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def format_recipe(settings: Settings, overrides: SettingOptions) -> str:
    """A recipe file that repeats a run, on any fold."""
    options: dict[str, Any] = dict(settings.to_options())
    has_whole_epochs = settings.steps == settings.epochs * settings.steps_per_epoch
    omitted = {"recipe", "fold", "folds", "steps" if has_whole_epochs else "epochs"}
    omitted |= {"steps_per_epoch"} - merge_recipe(overrides).keys()
    # JSON's strings, numbers, booleans and lists are valid TOML.
    lines = (
        f"{k} = {json.dumps(v, ensure_ascii=False)}\n"
        for k, v in options.items()
        if k not in omitted
    )
    return "".join(lines)


def merge_recipe(overrides: SettingOptions) -> SettingOptions:
    """Returns `overrides` over their recipe, whose learning rate follows a changed batch size."""
    recipe = read_recipe(overrides["recipe"]) if "recipe" in overrides else {}
    if "epochs" in overrides or "steps" in overrides:
        recipe.pop("steps", None)
        recipe.pop("epochs", None)
    if "learning_rate" in recipe and "batch_size" in recipe:
        ratio = overrides.get("batch_size", recipe["batch_size"]) / recipe["batch_size"]
        recipe["learning_rate"] *= math.sqrt(ratio)
    return recipe | overrides
