"""The iterator over a StreamingDataset's samples."""

import itertools
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NoReturn


class FailedPass:
    """Raises for ever. An iterator that ended after an error would look like a whole epoch."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __iter__(self) -> "FailedPass":
        return self

    def __next__(self) -> NoReturn:
        raise self._error


def iterate_samples(
    batches: Generator[list[Any], None, None], batch_size: int | None
) -> Iterator[Any]:
    """The batches' samples in turn, with no Python code between two of a batch."""
    return itertools.chain.from_iterable(_guarded(batches, batch_size))


def _guarded(batches: Generator[list[Any], None, None], batch_size: int | None) -> Iterator[Any]:
    with closing(batches):
        try:
            _check_dataloader(sys._getframe().f_back, batch_size)
            yield from batches
        except GeneratorExit:
            raise
        except BaseException as error:
            yield FailedPass(error)


def _check_dataloader(caller: Any, batch_size: int | None) -> None:
    """torch's DataLoader does not tell a dataset its batch size, but its fetcher's frame does."""
    if caller is None or caller.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        return
    indices = caller.f_locals.get("possibly_batched_index")
    if batch_size is not None and isinstance(indices, list) and len(indices) != batch_size:
        raise batch_size_mismatch(batch_size, len(indices))


def batch_size_mismatch(of_dataset: int, of_loader: int) -> ValueError:
    return ValueError(
        f"The dataset has batch_size={of_dataset} and its loader batch_size={of_loader}. Make them "
        "equal: the dataset deals whole batches to ranks and workers."
    )
