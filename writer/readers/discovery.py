"""From what the user typed to pieces."""

import logging
from collections.abc import Callable

from ..records import ConvertError
from .files import extension, local_file
from .options import ReadOptions
from .piece import Piece

_log = logging.getLogger("streaming_writer")


def find_pieces(
    inputs: list[str],
    options: ReadOptions,
    piece_bytes: int,
    report: Callable[[str], object] = _log.warning,
) -> list[Piece]:
    """Pieces of about `piece_bytes`. `report` is told, a line at a time, of files left out."""
    from ..inputs import text_pieces

    pieces: list[Piece] = []
    for path in inputs:
        try:
            file = local_file(path)
        except OSError as error:
            raise ConvertError(str(error)) from error
        text = extension(path) in (".txt", ".text", ".md")
        format = options.format or ("text" if text else "jsonl")
        pieces += text_pieces(file, format, options, piece_bytes)
    return pieces
