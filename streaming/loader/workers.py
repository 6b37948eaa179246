"""Running the batch builders in torch's worker processes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streaming.dataset.planner import Pass
from streaming.dataset.shared_value import SharedValue
from streaming.dataset.streaming_dataset import StreamingDataset
from streaming.loader.collation import Collate, collated_batches


class Workers:
    """An inner DataLoader whose items are whole batches, with the outer one's settings."""

    def __init__(self, outer: DataLoader[Any], dataset: StreamingDataset) -> None:
        self._batches = _Batches(dataset, outer.collate_fn)
        self._loader = DataLoader(
            self._batches,
            batch_size=None,
            collate_fn=_in_shared_memory,
            worker_init_fn=partial(_start_worker, outer.worker_init_fn),
            num_workers=outer.num_workers,
            pin_memory=outer.pin_memory,
            pin_memory_device=outer.pin_memory_device,
            timeout=outer.timeout,
            multiprocessing_context=outer.multiprocessing_context,
            generator=outer.generator,
            prefetch_factor=(outer.prefetch_factor or 2) if outer.num_workers else None,
            persistent_workers=outer.persistent_workers,
        )

    def play(self, plan: Pass) -> Iterator[Any]:
        self._batches.plan.set(plan)
        return iter(self._loader)


class _Batches(IterableDataset[Any]):
    def __init__(self, dataset: StreamingDataset, collate: Collate) -> None:
        self.dataset, self._collate = dataset, collate
        self.plan: SharedValue[Any] = SharedValue(None)

    def __iter__(self) -> Iterator[Any]:
        return collated_batches(self.dataset, self.plan.get(), self._collate)


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # Users' code expects to find its own dataset here.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_init:
        users_init(worker)


def _in_shared_memory(batch: Any) -> Any:
    """Left to the queue's thread, a failure here would drop the batch, and the loop would hang."""
    if get_worker_info():
        try:
            for value in tree_leaves(batch):
                if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                    value.share_memory_()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            raise OSError(
                "A worker cannot hand over its batch. Enlarge /dev/shm (docker run --shm-size), "
                f"raise the limit on open files (ulimit -n), or set num_workers=0. Cause: {error}"
            ) from error
    return batch
