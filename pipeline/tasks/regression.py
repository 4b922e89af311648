"""One or more numbers for each image. The model's outputs are in the targets' own units."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from image_shards.errors import UserError
from pipeline.config.settings import Settings
from pipeline.reporting.html import render_section, render_table
from pipeline.reporting.scatter import render_scatter_plot
from pipeline.reporting.sections import render_error_example
from pipeline.tasks.base import Direction, Task
from pipeline.tasks.grades import (
    MAX_GRADE_COUNT,
    assign_grades,
    find_grades,
    fit_thresholds,
    get_midpoints,
)
from pipeline.tasks.metrics import MetricAccumulator, compute_quadratic_kappa
from pipeline.types import Batch, HardExample, Metrics, Tensor
from pipeline.utils.csv_writer import extend_header
from pipeline.utils.plugins import is_plugin

MAX_PLOTTED_TARGETS = 8


class RegressionTask(Task):
    """`classes` are the targets' names, and an unknown label is NaN.

    Parameters:
        mean, deviation: Of each target in the training split.
        grades: The consecutive integers that a single target takes, if they are few.
        thresholds: With `--metric=quadratic_kappa`, the boundaries between those grades.
    """

    label_kind = "regression"
    predicts_probabilities = False
    loss_names = ("mse", "huber", "mae")
    training_metric = "mae"

    def fit_targets(self, sample_labels: Callable[[], np.ndarray]) -> Self:
        labels = np.ma.masked_invalid(sample_labels().astype(np.float64))
        deviation = labels.std(axis=0).filled(0)
        parameters = {
            "mean": labels.mean(axis=0).filled(0).tolist(),
            "deviation": np.where(deviation > 0, deviation, 1).tolist(),
        }
        if len(self.classes) == 1 and (grades := find_grades(labels.compressed())):
            parameters["grades"] = grades
        return replace(self, parameters=parameters)

    def check_settings(self, settings: Settings) -> None:
        if settings.metric == "quadratic_kappa" and "grades" not in self.parameters:
            raise UserError(
                "--metric=quadratic_kappa needs one target whose values are integers within a "
                f"range of {MAX_GRADE_COUNT}. For other targets, use rmse, mae or r2."
            )
        super().check_settings(settings)
        for name in ("label_smoothing", "balance_classes"):
            if getattr(settings, name):
                raise UserError(f"--{name} is for classes, but --data has numeric targets.")

    def add_output_layers(self, model: Any) -> Any:
        """The network itself then predicts standardized targets."""
        import keras

        scale, offset = self.parameters["deviation"], self.parameters["mean"]
        outputs = keras.layers.Rescaling(scale, offset, name="target_units")(model.outputs[0])
        return keras.Model(model.inputs[0], outputs, name=model.name)

    def remap_labels(self, labels: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
        remapped = np.full((len(labels), len(self.classes)), np.nan, np.float32)
        remapped[:, class_indices] = labels
        return remapped

    def compute_loss(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: np.ndarray | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        from pipeline.tasks.losses import compute_regression_loss, split_unknown
        from pipeline.tasks.user_loss import compute_user_loss

        labels, known = split_unknown(labels)
        if self.loss and is_plugin(self.loss):
            return compute_user_loss(self.loss, logits * known, labels, known, labels)
        errors = known * (logits - labels) / np.float32(self.parameters["deviation"])
        return compute_regression_loss(self.loss or self.loss_names[0], errors)

    def compute_training_metric(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        from keras import ops

        from pipeline.tasks.losses import split_unknown

        labels, known = split_unknown(labels)
        return known * ops.abs(logits - labels), known

    def activate_logits(self, logits: Tensor) -> Tensor:
        return logits

    def get_metric_directions(self) -> dict[str, Direction]:
        directions: dict[str, Direction] = {"rmse": "min", "mae": "min", "r2": "max"}
        if "grades" in self.parameters:
            directions["quadratic_kappa"] = "max"
        return directions | {"loss": "min"}

    def create_accumulator(self, keep_outputs: bool = False) -> MetricAccumulator:
        grades = self.parameters.get("grades", [])
        return _Accumulator(
            self.classes,
            tuple(self.get_metric_directions()),
            keep_outputs,
            grades=grades,
            thresholds=self.parameters.get("thresholds") or get_midpoints(grades),
        )

    def fit_postprocessing(self, accumulator: MetricAccumulator, metric: str) -> Self:
        if metric != "quadratic_kappa" or not accumulator.sums["targets"]:
            return self
        predictions, labels = (x[:, 0] for x in accumulator.concatenate_pairs())
        is_known = ~np.isnan(labels)
        thresholds = fit_thresholds(
            predictions[is_known], labels[is_known], self.parameters["grades"]
        )
        return replace(self, parameters={**self.parameters, "thresholds": thresholds})

    def get_scored_predictions(self, batch: Batch) -> np.ndarray:
        return np.asarray(batch["logits"])

    def get_table_header(self, key_columns: Sequence[str], probabilities: bool) -> list[str]:
        header = extend_header(key_columns, self.classes, prefix="predicted_")
        has_raw_values = probabilities and "thresholds" in self.parameters
        return header + [f"{header[-1]}_raw"] * has_raw_values

    def format_table_rows(self, prediction: np.ndarray, probabilities: bool) -> Iterator[list[Any]]:
        has_raw_values = probabilities and "thresholds" in self.parameters
        cells = self.format_class_cells(prediction, range(len(self.classes)))
        yield cells + list(prediction) * has_raw_values

    def format_class_cells(self, prediction: np.ndarray, class_indices: Sequence[int]) -> list[Any]:
        if thresholds := self.parameters.get("thresholds"):
            prediction = assign_grades(prediction, self.parameters["grades"], thresholds)
        return list(prediction[list(class_indices)])

    def compute_error_scores(self, batch: Batch) -> np.ndarray:
        errors = np.nan_to_num(batch["logits"] - batch["label"]) / self.parameters["deviation"]
        return np.asarray(np.abs(errors).max(axis=1))

    def render_report_section(
        self, split: str, accumulator: MetricAccumulator, hard_examples: Sequence[HardExample]
    ) -> str:
        predictions, labels = accumulator.concatenate_pairs()
        figures = [
            render_scatter_plot(name, labels[:, index], predictions[:, index])
            for index, name in enumerate(self.classes[:MAX_PLOTTED_TARGETS])
        ]
        per_target = accumulator.compute_metrics()["per_class"]
        rows = [[name, *metrics.values()] for name, metrics in per_target.items()]
        figures.append(render_table(["target", *per_target[self.classes[0]]], rows))
        mistakes = [
            render_error_example(x, _format_values(x.prediction), _format_values(x.label))
            for x in hard_examples
        ]
        return render_section(f"Targets in {split}", figures) + render_section(
            f"Largest errors in {split}", mistakes
        )


@dataclass(kw_only=True)
class _Accumulator(MetricAccumulator):
    """Each known value counts, also where the example's other targets are unknown."""

    grades: list[int]
    thresholds: list[float]

    def _count_known_targets(self, labels: np.ndarray) -> np.ndarray:
        return np.asarray((~np.isnan(labels)).sum(axis=1))

    def _compute_values(self) -> Metrics:
        predictions, labels = (x.astype(np.float64) for x in self.concatenate_pairs())
        per_target = {
            name: _compute_errors(predictions[:, index], labels[:, index])
            for index, name in enumerate(self.classes)
        }
        metrics: Metrics = {"per_class": per_target}
        for name in ("rmse", "mae", "r2"):  # Means over the targets, as in scikit-learn.
            values = [x[name] for x in per_target.values() if x[name] is not None]
            metrics[name] = float(np.mean(values)) if values else None
        if self.grades:
            grades = assign_grades(predictions[:, 0], self.grades, self.thresholds)
            pairs = zip(labels[:, 0].round().astype(int).tolist(), grades.tolist(), strict=True)
            metrics["quadratic_kappa"] = compute_quadratic_kappa(Counter(pairs))
        return metrics


def _compute_errors(predictions: np.ndarray, labels: np.ndarray) -> Metrics:
    is_known = ~np.isnan(labels)
    if not is_known.any():
        return {"rmse": None, "mae": None, "r2": None, "support": 0}
    errors, variance = (predictions - labels)[is_known], labels[is_known].var()
    squared_error = np.mean(errors**2)
    return {
        "rmse": float(np.sqrt(squared_error)),
        "mae": float(np.abs(errors).mean()),
        "r2": float(1 - squared_error / variance) if variance else None,
        "support": len(errors),
    }


def _format_values(values: np.ndarray) -> str:
    return ", ".join(f"{value:.4g}" for value in values[:MAX_PLOTTED_TARGETS])
