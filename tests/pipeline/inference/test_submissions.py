"""The layouts of sample submissions, filled with fixed predictions."""

from dataclasses import replace

import numpy as np
import pytest

from image_shards.errors import UserError
from pipeline.inference.outputs.prediction import OutputOptions, Prediction
from pipeline.inference.outputs.submission import Submission
from pipeline.tasks.registry import TASKS

CLASSIFIER = TASKS["single_label"](("cat", "dog", "fox"))
SEGMENTER = TASKS["segmentation"](("background", "1", "2"))
BINARY_SEGMENTER = TASKS["segmentation"](("background", "foreground"))
REGRESSOR = TASKS["regression"](("age", "size", "mass"))
VECTORS = {"a.jpg": [0.25, 0.125, 0.625], "b_1.jpg": [0.125, 0.75, 0.125]}
MASKS = {"a.jpg": [[1, 0], [1, 2]], "b_1.jpg": [[0, 0], [0, 0]]}


def fill_sample(tmp_path, task, sample, values=None, **options):
    """Rows are separated by semicolons in `sample` and in the result."""
    (path := tmp_path / "sample.csv").write_text(sample.replace(";", "\n"))
    values = values or (MASKS if task.is_per_pixel else VECTORS)
    submission = Submission(str(path), task, "accuracy", OutputOptions(**options))
    rows, _ = submission.create_rows(Prediction(x, np.array(y)) for x, y in values.items())
    return ";".join(",".join(map(str, row)) for row in rows)


@pytest.mark.parametrize(
    ("task", "sample", "expected"),
    [
        (CLASSIFIER, "label,id;cat,b_1;cat,a", "dog,b_1;fox,a"),
        (CLASSIFIER, "label,id;cat,a", "fox,a"),
        (CLASSIFIER, "guess,photo;cat,b_1.jpg;dog,a.jpg", "dog,b_1.jpg;fox,a.jpg"),
        (CLASSIFIER, "fox,key,cat;0.1,a,0.3;0.2,b_1,0.4", "0.625,a,0.25;0.125,b_1,0.125"),
        (CLASSIFIER, "image,predictions;a,cat new;b_1,cat new", "a,fox cat;b_1,dog cat"),
        (TASKS["multi_label"](CLASSIFIER.classes), "id,tags;a,cat dog", "a,fox"),
        (REGRESSOR, "mass,Age,id;0,0,a", "0.625,0.25,a"),
        (
            SEGMENTER,
            "ImageId_ClassId,EncodedPixels;a.jpg_2,1 1;a.jpg_1,1 1;b_1.jpg_1,1 1",
            "a.jpg_2,4 1;a.jpg_1,1 2;b_1.jpg_1,",
        ),
        (
            SEGMENTER,
            "ImageId,EncodedPixels,ClassId;a.jpg,1 4,0;b_1.jpg,1 4,0",
            "a.jpg,1 2,1;a.jpg,4 1,2;b_1.jpg,,1;b_1.jpg,,2",
        ),
        (SEGMENTER, "class,id,predicted;2,a,;1,a,;3,a,", "2,a,4 1;1,a,1 2;3,a,"),
        (BINARY_SEGMENTER, "ImageId,EncodedPixels;a,-1;b_1,-1", "a,1 2;b_1,-1"),
        (BINARY_SEGMENTER, "id,rle;b_1,", "b_1,"),
    ],
)
def test_submission_follows_the_layout_of_the_sample(tmp_path, task, sample, expected):
    assert fill_sample(tmp_path, task, sample) == f"{sample.split(';')[0]};{expected}"


def test_submission_has_integer_grades_if_the_run_has_thresholds(tmp_path):
    parameters = {"grades": [0, 1, 2], "thresholds": [0.2, 1.9]}
    task = replace(REGRESSOR, classes=("grade",), parameters=parameters)
    values = {"a": [0.3], "b": [1.8], "c": [-4.0], "d": [7.0]}
    assert fill_sample(tmp_path, task, "id,y;a,0;b,0;c,0;d,0", values) == "id,y;a,1;b,1;c,0;d,2"


def test_cell_with_unknown_words_gets_one_label_and_a_warning(tmp_path, capsys):
    assert fill_sample(tmp_path, CLASSIFIER, "id,y;a,x y z") == "id,y;a,fox"
    assert "--top_k=3" in capsys.readouterr().err
    assert fill_sample(tmp_path, CLASSIFIER, "id,y;a,x y z", top_k=3) == "id,y;a,fox cat dog"


@pytest.mark.parametrize(
    ("task", "sample", "options", "message"),
    [
        (CLASSIFIER, "id,cat,dog;a,0,0", {"top_k": 2}, "--top_k=2 fills one column"),
        (REGRESSOR, "id,y;a,0", {}, "do not fit"),
        (SEGMENTER, "id,rle;a,", {}, "do not fit"),
        (SEGMENTER, "Image_Label,rle;a.jpg_Fish,", {}, "rows for the classes Fish"),
    ],
)
def test_mismatched_sample_is_rejected(tmp_path, task, sample, options, message):
    with pytest.raises(UserError, match=message):
        fill_sample(tmp_path, task, sample, **options)
