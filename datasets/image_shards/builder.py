"""A TFDS builder over the converter's shards. No other module of the package imports TFDS."""

import os
from typing import Any, NoReturn, Unpack

import tensorflow_datasets as tfds

from image_shards import storage
from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.formats.manifest import DATASET_VERSION, INFO_FILE
from image_shards.options import ConvertOptions


class ImageShards(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A converted dataset as a TFDS builder.

    Args:
        data_dir: The dataset's directory; the `output` of `convert`.
        source: What `download_and_prepare` converts. Not needed for an existing dataset.
        **options: The options of `convert`.
    """

    VERSION = tfds.core.Version(DATASET_VERSION)

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike[str],
        source: str | os.PathLike[str] | None = None,
        **options: Unpack[ConvertOptions],
    ) -> None:
        self._source, self._options = source, options
        super().__init__(data_dir=os.path.expanduser(data_dir))
        # TFDS pickles these arguments, and passes them to the constructor to unpickle.
        self._original_state: Any = {"data_dir": data_dir, "source": source, **options}

    def download_and_prepare(self, **_: Any) -> None:
        """Converts the source, unless `data_dir` is up to date."""
        if self._source is not None:
            convert(os.fspath(self._source), self.data_dir, **self._options)
            self.info.read_from_directory(self.data_dir)
        elif not self.is_prepared():
            raise UserError(f"{self.data_dir} contains no dataset. Pass source= to convert one.")

    def is_prepared(self) -> bool:
        return storage.exists(storage.join(self.data_dir, INFO_FILE))

    def _build_data_dir(self, given_data_dir: str) -> tuple[str, str]:
        return given_data_dir, given_data_dir

    def _info(self) -> Any:
        return tfds.core.DatasetInfo(builder=self)  # TFDS reads the features from `data_dir`.

    def _split_generators(self, *_: Any) -> NoReturn:
        raise TypeError("The converter writes the shards: call download_and_prepare().")

    _generate_examples = _split_generators
