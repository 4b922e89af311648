"""python -m tools.compare RUN RUN ..."""

import os
from collections.abc import Mapping
from html import escape
from typing import Annotated, Any

from image_shards import storage
from image_shards.errors import UserError
from image_shards.utils.console import logger
from pipeline.reporting.html import HtmlText, format_value, render_section, render_table
from pipeline.reporting.page import render_compared_curves, render_container, render_page
from pipeline.runs.summary import RunSummary, read_summary
from pipeline.tasks.registry import create_task
from pipeline.utils.cli import run_command

TITLE = "Comparison of runs"
Table = list[list[Any]]  # The first row is the header.


def compare(
    *runs: Annotated[str, "Run directories, also of --fold=all and of unfinished runs."],
    output: Annotated[str, "The HTML file for the tables and the curves."] = "comparison.html",
) -> str:
    """Shows the scores of several runs and the settings that differ, and draws their curves."""
    if len(paths := dict.fromkeys(map(os.fspath, runs))) < 2:
        raise UserError(f"compare needs at least 2 run directories, but got {len(paths)}.")
    _check_output(output := os.fspath(output))
    summaries = {path: read_summary(path) for path in paths}
    metric_names = [summary.config.settings.metric for summary in summaries.values()]
    scores, settings = _tabulate_scores(summaries), _tabulate_settings(summaries)
    sections = [
        render_table(scores[0], scores[1:]),
        render_section(
            "Settings that differ", [render_table(x[0], x[1:]) for x in [settings] if x]
        ),
        render_compared_curves({path: x.history for path, x in summaries.items()}, metric_names),
    ]
    note = " ".join(_list_caveats(summaries))
    storage.write_bytes(output, render_page(TITLE, note, sections))
    logger.info(f"The curves are in {output}")
    text = "\n\n".join(filter(None, [_format_table(scores), _format_table(settings), note]))
    return HtmlText(text, render_container([f"<p>{escape(note)}</p>", *sections]))


def _check_output(output: str) -> None:
    if not output.lower().endswith(".html") or storage.is_directory(output):
        raise UserError(f"--output must be a file ending in .html, not {output}.")
    if storage.exists(output) and f"<title>{TITLE}<".encode() not in storage.read_bytes(output):
        raise UserError(f"--output={output} exists and is not a comparison. Set another --output.")


def _tabulate_scores(summaries: Mapping[str, RunSummary]) -> Table:
    """Every suitable validation metric, and the test value of each run's `--metric`."""
    configs = [summary.config for summary in summaries.values()]
    test_names = dict.fromkeys(config.settings.metric for config in configs)
    names = test_names | dict.fromkeys(
        name for x in configs for name in create_task(x).list_reported_metrics(x.settings.metric)
    )
    header = ["run", *(f"val_{x}" for x in names), *(f"test_{x}" for x in test_names)]
    table: Table = [[*header, "steps", "seconds"]]
    for path, summary in summaries.items():
        scores = [*map(summary.validation.get, names), *map(summary.test.get, test_names)]
        seconds = None if summary.seconds is None else f"{summary.seconds:.1f}"
        table.append([path, *scores, summary.steps or "unfinished", seconds])
    columns = [x for x in zip(*table, strict=True) if any(cell is not None for cell in x[1:])]
    return list(map(list, zip(*columns, strict=True)))


def _tabulate_settings(summaries: Mapping[str, RunSummary]) -> Table:
    """Empty if all runs have the same settings."""
    rows: dict[str, dict[str, Any]] = {}
    for path, summary in summaries.items():
        image = summary.config.image
        rows[path] = {**summary.config.settings.to_options()}
        rows[path] |= {"image_size": f"{image.height}x{image.width}"}
        rows[path] |= {"fold": "all"} if summary.fold_count else {}
    names = dict.fromkeys(name for row in rows.values() for name in row)
    different = [name for name in names if len({str(row.get(name)) for row in rows.values()}) > 1]
    cells = [
        [path, *(_format_setting(x.get(name)) for name in different)] for path, x in rows.items()
    ]
    return [["run", *different], *cells] if different else []


def _format_setting(value: Any) -> Any:
    return f"{value:.4g}" if isinstance(value, float) else value


def _list_caveats(summaries: Mapping[str, RunSummary]) -> list[str]:
    caveats = []
    if len({(x.config.data_fingerprint, x.fold_count) for x in summaries.values()}) > 1:
        caveats.append("The datasets or folds differ, so scores may be of different examples.")
    if any(summary.fold_count for summary in summaries.values()):
        caveats.append("With --fold=all, scores are out-of-fold and curves are means over folds.")
    return caveats


def _format_table(table: Table) -> str:
    rows = [[format_value(value) or "-" for value in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


if __name__ == "__main__":
    run_command(compare)
