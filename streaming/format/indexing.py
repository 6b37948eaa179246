"""What `holder[at]` means for datasets and shards."""

from typing import Any

import numpy as np


def select(holder: Any, at: Any, size: int) -> Any:
    if isinstance(at, int | np.integer):
        return holder.get_item(at + size if -size <= at < 0 else at)
    if isinstance(at, slice):
        return [holder.get_item(sample_id) for sample_id in range(size)[at]]
    if isinstance(at, np.ndarray) and at.ndim == 0:
        return holder[at.item()]
    if isinstance(at, list | range) or (isinstance(at, np.ndarray) and at.dtype != bool):
        return [holder[part] for part in at]
    raise ValueError(f"Index with an integer, a slice, or a list or array of ids, not {type(at)}.")
