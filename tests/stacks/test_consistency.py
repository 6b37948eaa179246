"""check_consistency on three ranks of a real group, of which the last is the odd one."""

import os
import shutil
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from streaming import Stream, StreamingDataLoader, StreamingDataset, check_consistency
from tests.datasets import flat, ids_of, write
from tests.stacks.ddp_group import complaint, on_ranks

SAMPLES, BATCH, ODD = 120, 4, 2


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("consistency") / "data", SAMPLES)


def dataset_of(data, **options):
    return StreamingDataset(local=data, **{"shuffle": True, "batch_size": BATCH} | options)


def verdict(make):
    """Of the check on `make(rank)`. All ranks must get the same."""
    verdicts = on_ranks(3, lambda rank: complaint(check_consistency, make(rank)))
    assert len(set(verdicts)) == 1
    return verdicts[0]


def test_what_does_not_shape_the_order_may_differ_and_the_check_moves_nothing(data, tmp_path):
    def run(rank):
        own = shutil.copytree(data, tmp_path / str(rank))
        dataset = dataset_of(own, predownload=10 + rank, download_retry=rank)
        loader = StreamingDataLoader(dataset, num_workers=rank)
        for given in (dataset, loader, DataLoader(dataset, BATCH)):
            check_consistency(given)
        ids = []
        for batch in loader:
            check_consistency(loader)
            ids += flat(ids_of([batch]))
        return ids, loader.state_dict()["epoch"]

    parts, epochs = zip(*on_ranks(3, run), strict=True)
    assert (sorted(flat(parts)), epochs) == (list(range(SAMPLES)), (0, 0, 0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("shuffle", False),
        ("shuffle_seed", 1),
        ("shuffle_algo", "naive"),
        ("shuffle_block_size", 30),
        ("cache_limit", 10**9),
        ("num_canonical_nodes", 6),
        ("batch_size", 2),
        ("drop_last", True),
        ("pad", False),
        ("epoch_size", 60),
        ("sampling_method", "fixed"),
        ("sampling_granularity", 5),
        ("batching_method", "stratified"),
        ("replication", 3),
    ],
)
def test_a_setting_that_differs_is_named(data, name, value):
    text = verdict(lambda rank: dataset_of(data, **{name: value} if rank == ODD else {}))
    (line,) = [line for line in text.splitlines() if line.startswith(f"  {name}: ")]
    assert line.endswith(f" on ranks 0, 1; {value} on rank 2")


def test_a_cache_limit_that_does_not_shape_the_order_may_differ(data):
    options = {"shuffle_block_size": 30}
    assert verdict(lambda rank: dataset_of(data, cache_limit=10**9 + rank, **options)) is None


@pytest.mark.parametrize("other", [{"count": SAMPLES + 60}, {"count": SAMPLES, "first": 1}])
def test_other_data_is_named(data, tmp_path, other):
    odd = write(tmp_path / "other", **other)
    assert "\n  the data (" in verdict(lambda rank: dataset_of(odd if rank == ODD else data))


def test_other_weights_are_named(data, tmp_path):
    second = write(tmp_path / "second", SAMPLES, first=SAMPLES)

    def make(rank):
        streams = [Stream(local=data, repeat=1), Stream(local=second, repeat=1 + (rank == ODD))]
        return StreamingDataset(streams=streams, batch_size=BATCH)

    weights = "weights: repeat=1, repeat=1 on ranks 0, 1; repeat=1, repeat=2 on rank 2"
    assert weights in verdict(make).replace(".0", "")


def test_another_view_is_named(data):
    text = verdict(lambda rank: dataset_of(data).select(range(rank == ODD, 60 + (rank == ODD))))
    assert "\n  the view " in text


def test_a_missed_set_epoch_is_named(data):
    def make(rank):
        dataset = dataset_of(data)
        if rank != ODD:
            dataset.set_epoch(4)
        return dataset

    assert "\n  epoch: 4 on ranks 0, 1; 0 on rank 2" in verdict(make)


def test_a_checkpoint_that_one_rank_did_not_load_is_named(data):
    def make(rank):
        list(islice(earlier := StreamingDataLoader(dataset_of(data)), 2))
        loader = StreamingDataLoader(dataset_of(data))
        if rank != ODD:
            loader.load_state_dict(earlier.state_dict())
        return loader

    assert "\n  sample_in_epoch: 24 on ranks 0, 1; 0 on rank 2" in verdict(make)


@pytest.mark.parametrize("kind", [StreamingDataLoader, DataLoader])
def test_the_loaders_settings_count(data, kind):
    def make(rank):
        return kind(dataset_of(data, batch_size=None), BATCH + rank // ODD, drop_last=rank == 0)

    assert verdict(make).splitlines()[1:] == [
        "  batch_size: 4 on ranks 0, 1; 5 on rank 2",
        "  drop_last: True on rank 0; False on ranks 1, 2",
    ]


def test_another_node_count_is_named(data):
    def make(rank):
        os.environ["GROUP_WORLD_SIZE"] = "3" if rank == ODD else "1"
        return dataset_of(data)

    assert "the number of nodes: 1 on ranks 0, 1; 3 on rank 2" in verdict(make)


@pytest.mark.parametrize(
    ("ranks", "count", "named"),
    [
        ([0, 0, 2], 3, "No process is data-parallel rank 1 of 3"),
        ([0, 1, 2], 5, "No process is data-parallel ranks 3, 4 of 5"),
        ([0, 0, 1], 2, "more processes than others"),
    ],
)
def test_a_split_with_a_gap_or_a_bias_is_named(data, ranks, count, named):
    assert named in verdict(lambda rank: dataset_of(data, rank=ranks[rank], world_size=count))


def test_a_rank_that_cannot_take_part_leaves_none_waiting(data):
    text = verdict(lambda rank: [] if rank == ODD else dataset_of(data))
    assert "rank 2: TypeError: Pass a StreamingDataset or its loader, not a list." in text
