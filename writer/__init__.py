"""Turn corpora into MDS datasets: the `mds` command and the functions behind it."""

from .commands import bench, export, head, info, merge, plan, reindex, show, verify
from .conversion import Summary, convert
from .records import ConvertError, RecordError

__all__ = [
    "ConvertError",
    "RecordError",
    "Summary",
    "bench",
    "convert",
    "export",
    "head",
    "info",
    "merge",
    "plan",
    "reindex",
    "show",
    "verify",
]
