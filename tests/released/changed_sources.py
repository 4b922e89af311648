"""Sources that today's defaults convert differently from 0.1.0, or refuse.

The files are uncompressed, so that their checksums do not depend on a library's version.
"""

import io

import numpy as np

from tests.image_shards.helpers import create_noise


def encode_pgm(values, comment=""):
    height, width = values.shape
    header = f"P5{comment}\n{width} {height}\n{np.iinfo(values.dtype).max}\n"
    return header.encode() + values.astype(values.dtype.newbyteorder(">")).tobytes()


def create_class_directories(create_file=lambda n: encode_pgm(create_noise(n, (12, 12)))):
    return {f"{'ab'[n // 30]}/{n}.pgm": create_file(n) for n in range(60)}


def create_table(get_label, get_directory=lambda n: "images"):
    files = {
        f"{get_directory(n)}/{n}.pgm": encode_pgm(create_noise(n, (12, 12))) for n in range(60)
    }
    return files | {"train.csv": "id,label\n" + "".join(f"{n},{get_label(n)}\n" for n in range(60))}


def create_ten_bit_array():
    images = create_noise(0, (60, 12, 12)).astype(np.uint16) * 4
    np.savez(stream := io.BytesIO(), images=images, labels=np.arange(60) % 2)
    return {"train.npz": stream.getvalue()}


def create_wide_masks():
    files = {}
    for n in range(20):
        values = create_noise(n, (12, 36 + n % 2))
        files |= {
            f"images/{n}.pgm": encode_pgm(values),
            f"masks/{n}.pgm": encode_pgm(values // 128),
        }
    return files


SOURCES = {
    "near_duplicates": lambda: create_class_directories(
        lambda n: encode_pgm(create_noise(n // 2, (12, 12)), f"\n# {n}")
    ),
    "ten_bit_files": lambda: create_class_directories(
        lambda n: encode_pgm(create_noise(n, (12, 12)).astype(np.uint16) * 4)
    ),
    "ten_bit_array": create_ten_bit_array,
    "missing_labels": lambda: create_table(lambda n: ("a", "b", "#N/A")[n % 3]),
    "prices": lambda: create_table(lambda n: 100 + n // 2 * 7),
    "table_against_folders": lambda: create_table(lambda n: "ab"[n % 2], lambda n: "ab"[n // 30]),
    "wide_masks": create_wide_masks,
}
