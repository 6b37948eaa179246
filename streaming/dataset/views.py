"""The methods that make a new dataset from an old one."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from streaming.dataset.arguments import whole_number
from streaming.dataset.filtering import passing_indices
from streaming.dataset.reading import Reading
from streaming.dataset.samples import column_names
from streaming.dataset.stored import StoredSamples
from streaming.dataset.transforms import Keep, Map
from streaming.order.permutation import Ints
from streaming.order.views import View

D = TypeVar("D", bound="Views")


class Views(StoredSamples):
    """Each method returns a new dataset on the same cache, and leaves this one as it was."""

    def select_columns(self: D, columns: str | Sequence[str]) -> D:
        """Only these columns. Before any `map`, the others are never decoded."""
        reading = self._reading
        if reading.transforms:
            keep = Keep(column_names(columns))
            return self._derived(replace(reading, transforms=(*reading.transforms, keep)))
        return self._derived(replace(reading, stored=reading.stored.narrowed(columns)))

    def select(self: D, ids: Iterable[int]) -> D:
        """Only the samples with these stored ids, once each and in stored order.

        Raises IndexError for an id that is not stored, and warns of those outside this view.
        """
        view, wanted = self._reading.view, self._ids(ids)
        indices = view.indices_of(wanted)
        if missing := len(wanted) - len(indices):
            warnings.warn(
                f"{missing} of these ids are not in this view. Ids count the stored samples, as "
                "`_id` does, and not a view's.",
                stacklevel=2,
            )
        return self._viewing(view.only(indices))

    def exclude(self: D, ids: Iterable[int]) -> D:
        """Without the samples with these stored ids."""
        view = self._reading.view
        return self._viewing(view.without(view.indices_of(self._ids(ids))))

    def take(self: D, n: int) -> D:
        """The first `n` samples in stored order."""
        return self._viewing(self._reading.view.between(0, whole_number(n, "n"), f"take {n}"))

    def skip(self: D, n: int) -> D:
        """All but the first `n` samples in stored order."""
        view = self._reading.view
        return self._viewing(view.between(whole_number(n, "n"), view.size, f"skip {n}"))

    def train_test_split(self: D, test_size: float | int, seed: int = 0) -> dict[str, D]:
        """Disjoint parts, "train" and "test", that depend only on the index and on `seed`.

        A fraction is taken of each stream, to the nearest sample, and an append moves no sample
        between the parts. A count is exact over all streams, but an append changes the split.
        """
        view, catalog = self._reading.view, self._samples.catalog
        first_shard = catalog.first_shards[catalog.stream_of]
        if isinstance(test_size, Integral) and 0 < int(test_size) < view.size:
            share, group = Fraction(int(test_size), view.size), np.zeros_like(first_shard)
        elif isinstance(test_size, Real) and 0 < float(test_size) < 1:
            share, group = Fraction(float(test_size)).limit_denominator(10**12), first_shard
        else:
            raise ValueError(
                f"test_size is a fraction between 0 and 1, or a count below {view.size}, not "
                f"{test_size!r}."
            )
        numbers = np.arange(len(catalog)) - first_shard
        test, train = view.split(share, whole_number(seed, "seed"), numbers, group)
        return {"train": self._viewing(train), "test": self._viewing(test)}

    def map(self: D, fn: Callable[..., Any], batched: bool = False, *, with_rng: bool = False) -> D:
        """Each sample becomes what `fn` returns for it. This runs in the workers.

        With `batched`, `fn` takes and returns a dict of equally long lists. With `with_rng`, it
        also takes a NumPy generator seeded by the seed, the epoch and the sample, or a list.
        """
        if not callable(fn):
            raise ValueError(f"map takes a function, not {fn!r}.")
        transforms = self._reading.transforms
        step = Map(fn, batched, with_rng, sum(isinstance(each, Map) for each in transforms))
        return self._derived(replace(self._reading, transforms=(*transforms, step)))

    def filter(
        self: D,
        fn: Callable[[Any], Any],
        columns: str | Sequence[str] | None = None,
        *,
        cache_key: str | None = None,
    ) -> D:
        """Only the samples that `fn` accepts. This reads all data now, in this process.

        With `columns`, `fn` sees only those stored columns, and no `map`. Under a `cache_key`, the
        result is kept on this machine for the same data: change the key when `fn` changes.
        """
        reading = self._reading
        if columns is not None:
            reading = replace(reading, stored=reading.stored.narrowed(columns), transforms=())
        return self._viewing(reading.view.only(passing_indices(reading, fn, cache_key)))

    def _derived(self: D, reading: Reading) -> D:
        derived = copy.copy(self)
        derived._reading = reading
        return derived

    def _viewing(self: D, view: View) -> D:
        return self._derived(replace(self._reading, view=view))

    def _part(self: D, rank: int, world_size: int) -> D:
        each, extra = divmod(self.num_samples, world_size)
        first, stop = (n * each + min(n, extra) for n in (rank, rank + 1))
        return self._viewing(self._reading.view.between(first, stop, f"{first} to {stop}"))

    def _ids(self, ids: Any) -> Ints:
        found, count = np.asarray(ids if hasattr(ids, "shape") else list(ids)), self._samples.count
        if found.size and found.dtype.kind not in "iu":
            raise ValueError(f"Ids are whole numbers, not {found.dtype}.")
        if len(outside := found[(found < -count) | (found >= count)]):
            raise IndexError(f"There is no sample {outside[0]}: the dataset stores {count}.")
        unique: Ints = np.unique(found.astype(np.int64) % max(1, count))
        return unique


def split_dataset_by_node(dataset: D, rank: int, world_size: int) -> D:
    """One of `world_size` parts that cover the dataset, and differ by at most one sample.

    A LocalDataset's part is a contiguous block. A StreamingDataset's part reads only its own
    shards, follows the dataset's `pad`, and ignores the ranks that the environment names. Views of
    such a part apply to the whole dataset, before it is split.
    """
    if not isinstance(dataset, Views):
        raise ValueError(f"Pass a StreamingDataset or a LocalDataset, not {type(dataset)}.")
    world_size = whole_number(world_size, "world_size", 1)
    return dataset._part(whole_number(rank, "rank", most=world_size - 1), world_size)
