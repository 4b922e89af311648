import shutil

from shardline import evaluate, predict, train
from tests.pipeline import helpers


def test_pseudo_labels_and_copies_never_reach_a_score(tmp_path):
    source = helpers.write_class_directories(tmp_path / "source", train=30, validation=12)
    extra = helpers.write_class_directories(tmp_path / "extra", seed=1, photos=9) / "photos"
    shutil.copy(source / "validation/red/validation2.png", extra / "renamed.png")
    options = {"model": helpers.LINEAR_MODEL, "steps": 2, "balance_classes": True}
    train(source, tmp_path / "teacher", **options)
    table = predict(tmp_path / "teacher", extra, tmp_path / "extra/p.csv", probabilities=True)
    metrics = train(
        source, tmp_path / "student", extra_train_data=table, augment="mixup", **options
    )
    assert metrics["excluded_examples"] == {"validation": 1}
    assert (
        metrics["validation"]["examples"]
        == evaluate(tmp_path / "student", source)["examples"]
        == 11
    )
    metrics = train(
        source, tmp_path / "folds", extra_train_data=table, fold="all", folds=2, **options
    )
    assert metrics["cross_validation"]["examples"] == 30
