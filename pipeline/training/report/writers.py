"""Assembles and writes the report of one run, and that of all folds of a run."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from image_shards import storage
from image_shards.utils.paths import get_file_name
from pipeline.reporting import page
from pipeline.reporting.html import render_note, render_section
from pipeline.runs.checkpoints import Progress
from pipeline.runs.config import RunConfig
from pipeline.runs.directory import read_config
from pipeline.runs.files import METRICS_FILE, REPORT_FILE, read_json
from pipeline.runs.summary import read_history
from pipeline.tasks.base import Task
from pipeline.tasks.metrics import MetricAccumulator
from pipeline.tasks.registry import create_task
from pipeline.training.report.hard_examples import read_hard_examples
from pipeline.types import HardExample, Metrics

HEAT_MAP_NOTE = (
    "Beside each image, yellow marks the regions that most raised the predicted class or, with "
    "several outputs, the output with the largest error."
)


def write_run_report(
    run: str,
    config: RunConfig,
    progress: Progress,
    split_metrics: Mapping[str, Metrics],
    sections: Sequence[str],
) -> None:
    """`sections` are HTML, and stand between the curves and the settings."""
    task, metric = create_task(config), config.settings.metric
    curves = page.render_curves(progress.history, ("loss", task.training_metric, metric))
    weights_source = f"epoch {progress.best_epoch}" if progress.best_epoch else "the last step"
    summary = (
        f"{progress.step:,} steps in {progress.seconds:,.0f} s on {config.hardware}. The weights "
        f"are from {weights_source}."
    )
    table = page.render_metrics(split_metrics, task.list_reported_metrics(metric))
    _write_page(run, config, summary, [table, render_section("Training", curves), *sections])


def write_folds_report(
    run: str, directories: Sequence[str], task: Task, accumulator: MetricAccumulator
) -> None:
    """`accumulator` holds the out-of-fold predictions of the finished runs in `directories`."""
    config = read_config(directories[0])
    names = task.list_reported_metrics(metric := config.settings.metric)
    folds = {get_file_name(path): read_json(path, METRICS_FILE) for path in directories}
    rows = {"out-of-fold": accumulator.compute_metrics()}
    rows |= {name: metrics["validation"] for name, metrics in folds.items()}
    rows |= _summarize_folds("folds", [x["validation"] for x in folds.values()], names)
    rows |= _summarize_folds("test", [x["test"] for x in folds.values() if "test" in x], names)
    histories = {get_file_name(path): read_history(path) for path in directories}
    examples = [x for path in directories for x in read_hard_examples(path)]
    examples = sorted(examples, key=lambda x: -x.error_score)[: task.max_hard_examples]
    summary = (
        f"{len(folds)} folds, {sum(x['steps'] for x in folds.values()):,} steps in "
        f"{sum(x['training_seconds'] for x in folds.values()):,.0f} s on {config.hardware}. Each "
        "fold's directory has its own report."
    )
    sections = [
        page.render_metrics(rows, names),
        page.render_compared_curves(histories, [metric]),
        render_errors(task, "out-of-fold predictions", accumulator, examples),
    ]
    _write_page(run, config, summary, sections, fold="all")


def render_errors(
    task: Task, split: str, accumulator: MetricAccumulator, examples: Sequence[HardExample]
) -> str:
    """The task's section on `split`. Empty if no target in it is known."""
    if not accumulator.sums["targets"]:
        return ""
    note = render_note(HEAT_MAP_NOTE) if any(x.heat_map is not None for x in examples) else ""
    return task.render_report_section(split, accumulator, examples) + note


def _summarize_folds(label: str, folds: list[Metrics], names: list[str]) -> dict[str, Metrics]:
    """A row of each metric's mean and sample standard deviation over the folds that define it."""
    values = {name: [x[name] for x in folds if x.get(name) is not None] for name in names}
    row = {name: f"{fmean(x):.4f} ± {stdev(x):.4f}" for name, x in values.items() if len(x) > 1}
    return {f"{label}, mean ± SD": row} if row else {}


def _write_page(
    run: str, config: RunConfig, summary: str, sections: Sequence[str], **overrides: str
) -> None:
    settings = page.render_settings(
        {**config.settings.to_options(), **overrides, **config.versions}
    )
    title = f"{config.settings.model}: {get_file_name(run.rstrip('/'))}"
    content = page.render_page(title, summary, [*sections, settings])
    storage.write_bytes(storage.join(run, REPORT_FILE), content)
