"""What is raised for bytes that are not what the format says."""

from json import JSONDecodeError
from typing import Any


class FormatError(ValueError):
    """An index, a shard or a stored value is malformed."""


class CorruptIndexError(FormatError, JSONDecodeError):
    """index.json does not parse. Programs written for mosaicml-streaming catch JSONDecodeError."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "", 0)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args
