import numpy as np
import pytest

from image_shards.errors import UserError
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    get_findings,
    read_labels,
    write_files,
)


def convert_cells(directory, cells, column="label", **options):
    write_files(directory, [f"image{n}.png" for n in range(len(cells))])
    rows = "".join(f'image{n},"{cell}"\n' for n, cell in enumerate(cells))
    return convert_and_open(
        write_files(directory, {"train.csv": f"id,{column}\n{rows}"}), **options
    )


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("label", [1000 + 37 * n for n in range(60)]),
        ("label", [18 + n % 30 for n in range(90)]),
        ("label", [1000 + 37 * n for n in range(12)]),
        ("Age", [n % 30 for n in range(90)]),
        ("Age", [20 + n % 18 for n in range(90)]),
        ("label", [f"{15 + n} kg" for n in range(30)]),
        ("SalePrice", [f"${n + 1},000" for n in range(30)]),
        ("target", [f"{n + 1}.00e-05" for n in range(30)]),
        ("target", [f"{n}.2%" for n in range(30)]),
        ("target", [n / 7 for n in range(30)] + ["unknown"]),
    ],
)
def test_quantities_become_classes_only_with_task(tmp_path, column, cells):
    with pytest.raises(
        UserError, match=rf"\({column}\) are .* numbers.*--task=regression.*--task=single_label"
    ):
        convert_cells(tmp_path, cells, column)
    assert len(convert_and_open(tmp_path, task="single_label").classes) == len(set(cells))


def test_quantities_in_arrays_and_pixel_tables_require_task(tmp_path):
    pixels, prices = create_noise(0, (30, 16)), 1000 + 37 * np.arange(30)
    np.savez(tmp_path / "data.npz", images=pixels, labels=prices)
    header = ",".join(["price", *(f"pixel{n}" for n in range(16))])
    rows = np.column_stack([prices, pixels])
    np.savetxt(tmp_path / "train.csv", rows, "%d", ",", header=header, comments="")
    for name in ("data.npz", "train.csv"):
        with pytest.raises(UserError, match="--task"):
            convert_and_open(tmp_path / name)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("label", [n % 30 for n in range(60)]),
        ("category_id", [7 * n + 3 for n in range(30)]),
        ("rating", [n % 10 / 2 for n in range(30)]),
    ],
)
def test_class_indices_and_grades_need_no_task(tmp_path, column, cells):
    assert len(convert_cells(tmp_path, cells, column).classes) == len(set(cells))


@pytest.mark.parametrize(
    ("cells", "missing"),
    [
        (["cat", "dog"], ["#N/A", "N/A", "NaN", "<NA>", "NULL", "#VALUE!", "#DIV/0!"]),
        (["0", "1"], ["NA", "None", "?", "-"]),
        (["cat", "dog", "cat|dog"], ["#N/A"]),
    ],
)
def test_missing_labels_are_omitted_and_reported(tmp_path, cells, missing):
    dataset = convert_cells(tmp_path, [*cells, *missing])
    assert dataset.classes == tuple(cells[:2])
    assert len(read_labels(dataset)["train"]) == len(cells)
    assert len(get_findings(dataset)["rows with no label"]) == len(missing)


def test_missing_label_replaces_the_default_cells(tmp_path):
    assert convert_cells(tmp_path, ["a", "N/A", "NA"], missing_label="NA").classes == ("N/A", "a")
    assert convert_and_open(tmp_path, missing_label="none").classes == ("N/A", "NA", "a")


def test_task_option_overrides_detection(tmp_path):
    dataset = convert_cells(tmp_path, ["x", "y"], task="multi_label")
    assert read_labels(dataset) == {"train": {"image0": {"x"}, "image1": {"y"}}}
    dataset = convert_cells(tmp_path, ["x", "y", "x y"], task="single_label")
    assert dataset.classes == ("x", "x y", "y")
    with pytest.raises(UserError, match=r"--task is segmentation.*--masks"):
        convert_and_open(tmp_path, task="segmentation")
