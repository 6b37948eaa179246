"""What `Accelerator.prepare` adds to a loader, without the second split that it would add too."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from streaming._extras import require
from streaming.dataset.planner import Pass
from streaming.dataset.wrappers import frames_of

if TYPE_CHECKING:
    from streaming.loader.dataloader import StreamingDataLoader


@dataclass(frozen=True)
class Prepared:
    device: Any
    non_blocking: bool


def prepared_by_caller(loader: "StreamingDataLoader") -> Prepared | None:
    """None unless an Accelerator is preparing a loader right now."""
    frame = next(frames_of("accelerate.accelerator"), None)
    if frame is None or frame.f_code.co_name != "prepare_data_loader":
        return None
    accelerator, place = frame.f_locals["self"], frame.f_locals["device_placement"]
    if accelerator.split_batches:
        raise ValueError(
            "StreamingDataLoader's batch_size is per process. Leave split_batches off, and divide "
            "batch_size by the number of processes."
        )
    layout = getattr(accelerator, "parallelism_config", None)
    copies = layout.tp_size * layout.cp_size if layout else 1
    shares, ranks = accelerator.num_processes // copies, loader._streaming._topology().ranks
    if ranks > shares:
        cure = (
            f"Pass replication={copies} to StreamingDataset."
            if copies > 1
            else "On CPUs, pass cpu=True to Accelerator, or use_cpu=True to TrainingArguments."
        )
        raise ValueError(
            f"The dataset is split over {ranks} ranks, but accelerate has {shares} data-parallel "
            f"processes. {cure}"
        )
    loader._streaming._has_prepared_loader = True
    accelerator.gather_for_metrics = partial(_gather_without_padding, accelerator)
    place = accelerator.device_placement if place is None else place
    return Prepared(accelerator.device if place else None, accelerator.non_blocking)


class PreparedSteps:
    """A pass, as accelerate's GradientState sees a loader. That holds it by a weak reference."""

    remainder = 0  # accelerate would cut the padding off the end, and ours is not all there.

    def __init__(self, how: Prepared, loader: "StreamingDataLoader", steps: Iterator[Any]) -> None:
        self._how, self._loader, self._steps = how, loader, steps
        self._accelerate = _accelerate()
        self._state = self._accelerate.state.GradientState()
        self.end_of_dataloader = False
        self.unpadded: list[int] = []
        """In a short last step, how many samples of each rank's batch are not padding."""

    def __iter__(self) -> "PreparedSteps":
        return self

    def __next__(self) -> Any:
        self._leave()
        batch, tally = next(self._steps), self._loader._tally
        self._state._add_dataloader(self)
        if tally and tally.steps == tally.dealer.steps:
            self.end_of_dataloader, self.unpadded = True, _unpadded(tally.plan)
        if self._how.device is None:
            return batch
        return self._accelerate.utils.send_to_device(
            batch, self._how.device, non_blocking=self._how.non_blocking
        )

    def _leave(self) -> None:
        others = [r for r in self._state.dataloader_references if r is not None and r is not self]
        self._state.dataloader_references = [None, *others]

    def __del__(self) -> None:
        # A dead reference would hide the loader of an enclosing loop.
        if self._state.initialized:
            self._leave()


def _unpadded(plan: Pass) -> list[int]:
    sizes: list[int] = plan.dealer().last_sizes.tolist()
    return sizes if any(sizes) and plan.pad and not plan.by_group else []


def _gather_without_padding(
    accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    active, processes = accelerator.gradient_state.active_dataloader, accelerator.num_processes
    if not isinstance(active, PreparedSteps) or not active.unpadded:
        return gathered
    counts = [active.unpadded[n * len(active.unpadded) // processes] for n in range(processes)]

    def real(rows: Any) -> Any:
        each = len(rows) // processes
        kept = [n * each + row for n, count in enumerate(counts) for row in range(min(count, each))]
        return [rows[row] for row in kept] if isinstance(rows, list) else rows[kept]

    utils = _accelerate().utils
    try:
        utils.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return real(gathered) if processes > 1 else gathered
    return utils.recursively_apply(lambda rows: real(rows) if rows.ndim else rows, gathered)


def _accelerate() -> Any:
    return require("accelerate", extra="transformers", purpose="A prepared loader")
