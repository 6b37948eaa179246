"""A map-style dataset over a folder."""

from typing import Any

from torch.utils.data import Dataset

from streaming.dataset.samples import Samples
from streaming.dataset.stored import StoredSamples
from streaming.dataset.stream import Location, Stream


class LocalDataset(StoredSamples, Dataset[Any]):
    """Reads a dataset in place, for use with torch's samplers. The folder is never written.

    Compressed shards unpack into the default cache. Raises ValueError for a `pkl` column without
    `allow_unsafe_types`.
    """

    def __init__(
        self, local: Location, split: str | None = None, *, allow_unsafe_types: bool = False
    ) -> None:
        stream = Stream(local=local, split=split)
        self.local, self.split = stream.local, stream.split
        self._samples = Samples([stream._source()], None, allow_unsafe_types)

    def __len__(self) -> int:
        return self.num_samples
