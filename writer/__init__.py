"""Turn corpora into MDS datasets: the `mds` command and the functions behind it."""

from .commands import export, head, info, merge, reindex, show, verify
from .conversion import Summary, convert
from .records import ConvertError, RecordError

__all__ = [
    "ConvertError",
    "RecordError",
    "Summary",
    "convert",
    "export",
    "head",
    "info",
    "merge",
    "reindex",
    "show",
    "verify",
]
