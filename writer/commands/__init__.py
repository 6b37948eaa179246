"""Looking at datasets and mending them."""

from .cli import register
from .exporting import export
from .looking import head, show
from .overview import info, merge
from .reindexing import reindex
from .verifying import verify

__all__ = ["export", "head", "info", "merge", "register", "reindex", "show", "verify"]
