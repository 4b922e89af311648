"""Writes the files of a finished run: weights, report and metrics."""

from dataclasses import replace
from typing import Any

import keras

from image_models.build import set_precision, split_classifier
from image_models.inference_mode import pin_inference_mode
from image_shards import storage
from image_shards.utils.console import logger
from pipeline.config.recipes import format_recipe
from pipeline.data.loader import Loader
from pipeline.inference.batched import ForwardFunction, choose_inference_batch_size
from pipeline.inference.evaluator import EvaluationResult
from pipeline.inference.test_time_augmentation import add_test_time_augmentation
from pipeline.lineage.files import Lineage, write_lineage
from pipeline.lineage.keys import ExampleKeys, compute_keys, concatenate_keys
from pipeline.runs.checkpoints import Progress
from pipeline.runs.config import write_config
from pipeline.runs.files import (
    METRICS_FILE,
    RECIPE_FILE,
    TRAINED_EXAMPLES_FILE,
    write_json,
)
from pipeline.runs.model_io import save_weights
from pipeline.training.context import RunContext
from pipeline.training.fine_tuning.features import create_feature_evaluator
from pipeline.training.fine_tuning.head import uses_cached_features
from pipeline.training.inputs import create_evaluator, create_loader
from pipeline.training.out_of_fold import save_fold_outputs
from pipeline.training.report.augmented_batch import render_augmented_batch
from pipeline.training.report.hard_examples import save_hard_examples
from pipeline.training.report.heat_maps import add_heat_maps
from pipeline.training.report.writers import render_errors, write_run_report
from pipeline.training.step.train_step import TrainStep


def save_final_weights(
    context: RunContext, model: keras.Model, weights: list[Any], train_keys: ExampleKeys
) -> None:
    """Assigns `weights` to `model`, and saves them with the keys of this host's examples."""
    model.set_weights(weights)
    with context.timer.measure_phase("saving"):
        lineage = Lineage([concatenate_keys(context.engine.all_gather_object(train_keys))])
        if "validation" in context.exclusions:
            keys = compute_keys(create_loader(context, "validation"))
            lineage.held_out.append(concatenate_keys(context.engine.all_gather_object(keys)))
        if context.engine.is_chief:
            context.verify_lock()
            write_lineage(context.directory, TRAINED_EXAMPLES_FILE, lineage)
            save_weights(context.directory, model)


def finalize_run(
    context: RunContext, train_step: TrainStep, progress: Progress, train_loader: Loader
) -> dict[str, Any]:
    """Evaluates the model in float32, as `load_model` returns it, and marks the run as finished."""
    plan, settings = context.plan, context.plan.settings
    set_precision(train_step.model, "float32")
    model = pin_inference_mode(train_step.model)
    forward = add_test_time_augmentation(model, settings.test_augment, context.task)
    is_fold = settings.fold is not None
    with context.timer.measure_phase("scoring"):
        results = _evaluate_split(context, "validation", forward, model)
        if results:
            task = context.task.fit_postprocessing(
                results["validation"].accumulator, settings.metric
            )
            if task != context.task:
                context = replace(context, plan=replace(plan, task=task))
                results = _evaluate_split(context, "validation", forward, model)
        results |= _evaluate_split(context, "test", forward, model)
        sections = _render_errors(context, model, results)
        sections.append(render_augmented_batch(train_step, train_loader))
    split_metrics = {split: x.accumulator.compute_metrics() for split, x in results.items()}
    metrics = {
        "steps": progress.step,
        "planned_steps": settings.steps,
        "batch_size": plan.batch.size,
        "replicas": plan.devices.replica_count,
        "backend": plan.devices.backend,
        "best_epoch": progress.best_epoch,
        "training_seconds": round(progress.seconds, 2),
        "seconds": {phase: round(x, 2) for phase, x in context.timer.seconds.items()},
        **split_metrics,
    }
    if counts := {split: int(x.sum()) for split, x in context.exclusions.items() if x.any()}:
        metrics["excluded_examples"] = counts
    if context.engine.is_chief:
        context.verify_lock()
        if is_fold and "validation" in results:
            save_fold_outputs(
                context.directory,
                results["validation"].accumulator.get_outputs(),
                context.dataset.splits["validation"],
                context.exclusions["validation"],
            )
            examples = results["validation"].hard_examples
            save_hard_examples(context.directory, examples, context.task.is_per_pixel)
        if context.task != plan.task:
            write_config(context.directory, context.config)
        recipe = format_recipe(settings, context.overrides)
        storage.write_bytes(storage.join(context.directory, RECIPE_FILE), recipe.encode())
        write_run_report(context.directory, context.config, progress, split_metrics, sections)
        write_json(context.directory, METRICS_FILE, metrics)
    context.engine.barrier()  # No host returns before the run is complete.
    return metrics


def _evaluate_split(
    context: RunContext, split: str, forward: ForwardFunction, model: keras.Model
) -> dict[str, EvaluationResult]:
    """Empty if `split` has nothing to score."""
    plan = context.plan
    is_exact = plan.devices.on_cpu and plan.precision == "float32"
    if uses_cached_features(context) and is_exact and plan.settings.test_augment == "none":
        _, head = split_classifier(model)
        evaluator = create_feature_evaluator(context, split, head, head.weights, model)
    else:
        evaluator = create_evaluator(context, split, forward, model.weights)
    if not evaluator:
        return {}
    is_fold = context.plan.settings.fold is not None and split == "validation"
    return {split: evaluator.evaluate(find_hard_examples=True, keep_outputs=is_fold)}


def _render_errors(
    context: RunContext, model: keras.Model, results: dict[str, EvaluationResult]
) -> list[str]:
    """Adds heat maps to the first result, and renders it.

    That is validation where there is one, so that nobody tunes on the test split.
    """
    if not results:
        return []
    engine, plan, (split, result) = context.engine, context.plan, next(iter(results.items()))
    batch_size = choose_inference_batch_size(engine, plan.image, plan.devices.on_cpu)
    try:
        result.hard_examples = add_heat_maps(
            engine, model, context.task, result.hard_examples, batch_size
        )
    except Exception as error:  # A user's layer must not prevent a trained run from finishing.
        logger.warning(f"The report has no heat maps: {type(error).__name__}: {error}")
    return [render_errors(context.task, split, result.accumulator, result.hard_examples)]
