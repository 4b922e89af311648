"""Parses `kaggle://` URIs."""

import re
from dataclasses import dataclass

from image_shards.errors import UserError

SCHEME = "kaggle://"
_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_URI_PATTERN = re.compile(rf"({_NAME_PATTERN})/({_NAME_PATTERN})(?:/versions/([0-9]+))?(?:/(.*))?")


@dataclass(frozen=True)
class KaggleUri:
    """A dataset or a competition, and a path inside it. `str` omits that path."""

    owner: str  # "competitions" for a competition.
    slug: str
    version: int | None  # None for the latest version.
    subpath: str

    @property
    def is_competition(self) -> bool:
        return self.owner == "competitions"

    @property
    def handle(self) -> str:
        """The identifier that Kaggle's clients take."""
        return self.slug if self.is_competition else str(self).removeprefix(SCHEME)

    def __str__(self) -> str:
        version = "" if self.version is None else f"/versions/{self.version}"
        return f"{SCHEME}{self.owner}/{self.slug}{version}"


def parse_uri(text: str) -> KaggleUri:
    """Parses `[kaggle://]OWNER/SLUG[/versions/N][/SUBPATH]`.

    Raises:
        UserError: `text` is malformed, contains `..`, or gives a competition a version.
    """
    match = _URI_PATTERN.fullmatch(text.removeprefix(SCHEME))
    if not match or ".." in text.split("/") or (match[1] == "competitions" and match[3]):
        raise UserError(
            f"{text!r} is not a Kaggle URI. Write kaggle://OWNER/SLUG, "
            "kaggle://OWNER/SLUG/versions/N or kaggle://competitions/NAME, with any subpath."
        )
    version = int(match[3]) if match[3] else None
    return KaggleUri(match[1], match[2], version, (match[4] or "").strip("/"))
