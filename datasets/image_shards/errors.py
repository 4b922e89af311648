"""The errors that commands print without a traceback."""


class UserError(Exception):
    """An error that the user can fix. The message names the cause, the values and the remedy."""


class TransientError(UserError):
    """A failure of the network or of a service, after which a retry may succeed."""


class DamagedShardError(UserError):
    """A shard is corrupt. The arguments are the shard's path and a description of the defect."""

    def __str__(self) -> str:
        return "{} is damaged: {}. Copy or convert the data again.".format(*self.args)


class ImageDecodeError(UserError):
    """An image cannot be decoded. The message is the cause, without the file's name."""


class ExpiredCopyError(TransientError):
    """Kaggle has deleted a dataset's `gs://kds-...` mirror. `resolve_uri` may replace it."""
