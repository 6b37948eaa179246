"""A loop with a real step gets its next batch made meanwhile, and nothing else changes."""

import threading
import time

import pytest

from streaming import StreamingDataLoader, StreamingDataset
from streaming.loader.read_ahead import ReadAhead
from tests.datasets import ids_of, write
from tests.faults.processes import wait_for


def slowly(batches):
    for batch in batches:
        yield batch
        time.sleep(0.003)


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "mds-read-ahead"]


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data", 200)


def loader_of(data, **options):
    return StreamingDataLoader(StreamingDataset(local=data, shuffle=True), 8, **options)


def test_the_next_batch_is_made_during_the_step_and_an_error_waits_for_its_turn():
    made = []

    def numbers():
        for number in range(4):
            made.append(threading.current_thread().name)
            yield number
        raise OSError("gone")

    batches = slowly(ReadAhead(numbers()))
    assert [next(batches), next(batches)] == [0, 1]
    wait_for(lambda: len(made) == 3)
    assert made[2] == "mds-read-ahead"
    assert [next(batches), next(batches)] == [2, 3]
    with pytest.raises(OSError, match="gone"):
        next(batches)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_order_checkpoints_and_skips_ignore_what_was_read_ahead(data, options):
    plain = loader_of(data)
    first, second = ids_of(plain), ids_of(plain)
    before, loader = helpers(), loader_of(data, **options)
    batches = slowly(loader)
    assert ids_of(next(batches) for _ in range(5)) == first[:5]
    assert helpers() != before
    state = loader.state_dict()
    loader.skip(3)
    assert ids_of(next(batches) for _ in range(4)) == first[8:12]
    assert ids_of(slowly(loader)) == second
    loader.load_state_dict(state)
    assert ids_of(slowly(loader)) == first[5:]
    del batches
    wait_for(lambda: set(helpers()) <= set(before))


def test_users_code_stays_in_the_thread_of_the_loop(data):
    threads = set()

    def note(value):
        threads.add(threading.current_thread())
        return value

    dataset = StreamingDataset(local=data)
    list(slowly(StreamingDataLoader(dataset.map(note), 8)))
    list(slowly(StreamingDataLoader(dataset, 8, collate_fn=note)))
    assert threads == {threading.current_thread()}
