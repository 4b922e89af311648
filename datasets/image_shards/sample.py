"""The bundled sample: part of Fashion-MNIST, credited in sample_data/LICENSE.txt."""

from pathlib import Path


def get_sample_path() -> str:
    """Returns the path of the sample's `.npz` file, which is a valid source."""
    return str(Path(__file__).parent / "sample_data" / "fashion_mnist.npz")
