"""A run's settings, after the recipe and the defaults have been applied."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Self, cast

from image_shards.dataset import ResizeMode
from pipeline.config.options import ScheduleName, SettingOptions, TestAugment


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field has the name and meaning of its flag, and is stored under that name.

    A new field needs a default that gives the behavior of the runs stored without it.
    """

    model: str
    pretrained: str | None
    epochs: int
    steps: int
    steps_per_epoch: int
    batch_size: int
    learning_rate: float
    optimizer: str
    schedule: ScheduleName
    warmup: float
    weight_decay: float
    label_smoothing: float
    weight_averaging: float
    balance_classes: bool
    augment: str
    test_augment: TestAugment
    metric: str
    patience: int
    seed: int

    freeze: bool = False
    head_steps: int = 0
    layer_decay: float = 1.0
    task: str | None = None
    recipe: str | None = None
    backbone: str | None = None
    init_from: str | None = None
    extra_train_data: list[str] | None = None
    loss: str | None = None
    image_size: int | str | None = None
    crop_size: int | None = None
    resize: ResizeMode | None = None
    fold: int | None = None
    folds: int | None = None
    image_key: str | None = None
    label_key: list[str] | None = None
    id_key: str | None = None
    label_base: int | None = None

    @classmethod
    def from_options(cls, options: SettingOptions) -> Self:
        """Raises KeyError if `options` lacks a field that has no default."""
        values: dict[str, Any] = dict(options)
        for field in fields(cls):
            if field.default is MISSING and field.name not in values:
                raise KeyError(f"settings.{field.name}")
        if values["pretrained"] == "none":
            values["pretrained"] = None
        return cls(**values)

    def to_options(self) -> SettingOptions:
        """Returns the options that give these settings. They are also the stored form."""
        values = vars(self) | {"pretrained": self.pretrained or "none"}
        return cast(SettingOptions, {name: x for name, x in values.items() if x is not None})
