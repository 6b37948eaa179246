"""Who is measured. To add one, write a module here and list it in CONTENDERS.

A module is imported only in its contender's process, and has three functions:

- `candidates(workload)`: the Settings worth trying, the likeliest first;
- `write(folder, workload, **settings.write)`;
- `loader(folder, workload, batch_size, workers, **settings.read)`: an iterable that gives a
  shuffled epoch of batches each time.
"""

from typing import Any, NamedTuple

# For the peers that split files among workers, and that shuffle through a buffer.
SHARDS, SHUFFLE_BUFFER = 8, 1000


class Settings(NamedTuple):
    write: dict[str, Any]
    read: dict[str, Any]


class Contender(NamedTuple):
    label: str
    module: str
    distribution: str
    """Whose version is reported."""
    is_peer: bool = False
    """Runs under the peers' Python."""
    share: float = 1
    """Of the small samples. A slow loader's whole epochs would take most of the run."""


CONTENDERS = {
    "ours": Contender("StreamingDataLoader", "ours", "mds-streaming"),
    "ours-torch": Contender(
        "StreamingDataset in torch's DataLoader", "ours_torch", "mds-streaming"
    ),
    "litdata": Contender("litdata", "lit", "litdata", True),
    "mosaic": Contender("mosaicml-streaming", "mosaic", "mosaicml-streaming", True, 0.25),
    "webdataset": Contender("webdataset", "wds", "webdataset", True, 0.25),
    "datasets": Contender("Hugging Face datasets", "hf", "datasets", True, 0.25),
    "limit": Contender("limit: only copying, or decoding", "limit", "numpy"),
}
