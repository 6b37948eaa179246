"""Turn corpora into MDS datasets: the `mds` command and the functions behind it."""

from .conversion import Summary, convert
from .records import ConvertError, RecordError

__all__ = ["ConvertError", "RecordError", "Summary", "convert"]
