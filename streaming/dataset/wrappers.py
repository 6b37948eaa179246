"""Refusing wrappers that would split a rank's share once more, and so lose most of the data."""

import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streaming.dataset.playing import Playing

_SPLITTERS = ("DataLoaderDispatcher", "IterableDatasetShard")


def frames_of(*modules: str) -> Iterator[FrameType]:
    """The callers whose module's name ends in one of these, innermost first."""
    for frame, _ in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).endswith(modules):
            yield frame


def refuse_second_split(dataset: "Playing") -> None:
    """accelerate does not tell a dataset that it is wrapped, but its frames do.

    They are on the stack in `set_epoch`, in `__iter__` (a forked worker inherits them), and while
    the dataset is pickled for a spawned worker.
    """
    for frame in frames_of("accelerate.data_loader", "transformers.trainer_pt_utils"):
        wrapper = frame.f_locals.get("self")
        kind = type(wrapper).__name__
        if kind in _SPLITTERS and (ranks := dataset._topology().ranks) > 1:
            raise ValueError(
                f"StreamingDataset gives each of the {ranks} ranks its own share, and {kind} would "
                f"split that again: only 1/{ranks} of the data would be used. In place of Trainer, "
                "use streaming.integrations.huggingface.StreamingTrainer. In place of a "
                "DataLoader, give accelerator.prepare() a StreamingDataLoader."
            )
        skips = kind == "SkipDataLoader" or getattr(wrapper, "skip_batches", False)
        if skips and dataset._passes.peek()[1].loaded:
            raise ValueError(
                "The loaded checkpoint has already moved this dataset past the batches trained on, "
                "and skip_first_batches would skip as many again. Leave that call out."
            )
        if kind == "SkipDataLoader" and dataset._has_prepared_loader:
            raise ValueError(
                "skip_first_batches builds another loader, whose batches save_state would not "
                "count. Call skip(batches) on the StreamingDataLoader, and iterate over that."
            )
