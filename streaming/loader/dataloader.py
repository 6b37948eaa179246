"""StreamingDataLoader."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from streaming.dataset.iterator import batch_size_mismatch
from streaming.dataset.streaming_dataset import StreamingDataset
from streaming.loader.collation import collated_batches
from streaming.loader.steps import Steps, Tally
from streaming.loader.workers import Workers

_OF_THE_DATASET: Any = object()


class StreamingDataLoader(DataLoader[Any]):
    """A DataLoader that can checkpoint, and that decodes whole batches at once.

    It takes DataLoader's arguments. `batch_size` is needed on only one of the loader and the
    dataset, and `drop_last` on either drops the short last step on all ranks. With any other kind
    of dataset it is a plain DataLoader. Raises ValueError for `in_order=False`.
    """

    def __init__(
        self, dataset: Any, batch_size: int | None = _OF_THE_DATASET, *args: Any, **kwargs: Any
    ) -> None:
        of_dataset = dataset.batch_size if isinstance(dataset, StreamingDataset) else None
        if batch_size is _OF_THE_DATASET:
            batch_size = of_dataset or 1
        if of_dataset and batch_size and of_dataset != batch_size:
            raise batch_size_mismatch(of_dataset, batch_size)
        if isinstance(dataset, StreamingDataset) and not kwargs.get("in_order", True):
            raise ValueError("in_order=False would make the order depend on timing. Leave it out.")
        super().__init__(dataset, batch_size, *args, **kwargs)
        self._tally: Tally | None = None
        self._persistent: Workers | None = None
        self._steps: weakref.ref[Steps] | None = None

    def __len__(self) -> int:
        """Steps in a whole epoch, the same on every rank."""
        dataset = self.dataset
        if not isinstance(dataset, StreamingDataset) or not self.batch_size:
            return super().__len__()
        if type(dataset).__len__ is not StreamingDataset.__len__:
            return super().__len__()
        samples = dataset._samples_per_rank(self.batch_size, self.drop_last or dataset.drop_last)
        return -(-samples // self.batch_size)

    def __iter__(self) -> Any:
        dataset = self.dataset
        if not isinstance(dataset, StreamingDataset) or not self.batch_size:
            return super().__iter__()
        plan = dataset._begin(self.batch_size, self.drop_last or dataset.drop_last, by_loader=True)
        batches: Iterator[Any]
        if self.persistent_workers:
            if self._steps and (earlier := self._steps()):
                earlier.fail(RuntimeError("A newer iterator has taken the persistent workers."))
            self._persistent = self._persistent or Workers(self, dataset)
            batches = self._persistent.play(plan)
        elif self.num_workers or self.pin_memory:
            batches = Workers(self, dataset).play(plan)
        else:
            batches = collated_batches(dataset, plan, self.collate_fn)
        self._tally = Tally(plan, dataset._passes)
        steps = Steps(batches, self._tally, dataset._passes, not dataset._overrides("__iter__"))
        self._steps = weakref.ref(steps)
        return steps

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_persistent": None, "_steps": None}

    @property
    def num_samples_yielded(self) -> int:
        """Samples that this rank has been handed in the current pass."""
        return self._tally.samples if self._tally else 0

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any] | None:
        """The position after the last batch handed out: small, JSON-able and equal on all ranks.

        None for other kinds of dataset.
        """
        dataset, tally = self.dataset, self._tally
        if not isinstance(dataset, StreamingDataset):
            return None
        if not self.batch_size:
            raise ValueError("A loader with batch_size=None cannot count steps. Give it one.")
        if tally is None or tally.commands_seen != dataset._passes.commands:
            upcoming = dataset._passes.peek()[1].on_nodes(dataset._topology().nodes)
            start, position = upcoming, upcoming.position
        else:
            start, position = tally.plan.start, tally.position
        # A subclass may add keys of its own.
        extra = dataset.state_dict(position - start.position, False)
        return extra | dataset._checkpoint(start, position)

    def load_state_dict(self, obj: Mapping[str, Any] | None) -> None:
        """Make the next pass resume at the step after the checkpoint, on any topology."""
        if isinstance(self.dataset, StreamingDataset):
            self.dataset.load_state_dict(obj or {})
