"""Who is measured. To add one, write a module here and list it in CONTENDERS.

A module is imported only in its contender's process, and has three functions:

- `candidates(workload)`: the Settings worth trying, the likeliest first;
- `write(folder, workload, **settings.write)`;
- `loader(folder, workload, batch_size, workers, **settings.read)`: an iterable that gives a
  shuffled epoch of batches each time.
"""

from typing import Any, NamedTuple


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


CONTENDERS = {
    "ours": Contender("StreamingDataLoader", "ours", "mds-streaming"),
    "ours-torch": Contender("torch's DataLoader", "ours_torch", "mds-streaming"),
    "litdata": Contender("litdata", "lit", "litdata", is_peer=True),
    "mosaic": Contender("mosaicml-streaming", "mosaic", "mosaicml-streaming", is_peer=True),
    "limit": Contender("limit: copying the bytes", "limit", "numpy"),
}
