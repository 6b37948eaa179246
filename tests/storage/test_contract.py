"""What every store does alike."""

import os
import pickle

import pytest

from streaming.storage import NotFoundError, open_store


@pytest.fixture(params=["path", "file", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return open_store(request.getfixturevalue("s3") + "/some data#1/")
    folder = tmp_path / "some data#1"
    return open_store(folder if request.param == "path" else folder.as_uri())


def fetch(store, name, *span):
    with store.open(name, *span) as download:
        return download.stat, b"".join(iter(lambda: download.read(1 << 16), b""))


def test_files_come_back_as_they_were_uploaded(store, tmp_path):
    contents = {"empty": b"", "a/b/é +.mds": os.urandom(300_000), "from-file": b"abc"}
    assert list(store.files()) == []
    (tmp_path / "source").write_bytes(b"abc")
    for name, data in contents.items():
        store.upload(name, tmp_path / "source" if name == "from-file" else data)

    listed = dict(store.files())
    assert listed.keys() == contents.keys()
    for name, data in contents.items():
        assert fetch(store, name) == (store.stat(name), data)
        assert listed[name] == store.stat(name)
        assert listed[name].size == len(data)


def test_a_range_is_a_slice_and_reports_the_whole_size(store):
    data = bytes(range(10))
    store.upload("f", data)
    for start, length in [(0, 1), (3, 4), (3, None), (8, 100), (4, 0), (10, 1), (50, None)]:
        assert fetch(store, "f", start, length) == (store.stat("f"), data[start:][:length])


def test_a_rewrite_changes_the_version(store):
    store.upload("f", b"old")
    before = store.stat("f")
    store.upload("f", b"newer")
    assert store.stat("f").version != before.version


def test_a_deleted_file_is_not_found(store):
    store.upload("f", b"x")
    store.delete("f")
    store.delete("f")
    for request in (store.stat, lambda name: fetch(store, name)):
        with pytest.raises(NotFoundError) as raised:
            request("f")
        assert store.url_of("f") in str(raised.value)


def test_the_callers_own_errors_are_not_relabelled(store):
    store.upload("f", b"x")
    mine = OSError(28, "No space left on device")
    with pytest.raises(OSError) as raised, store.open("f"):
        raise mine
    assert raised.value is mine


def test_a_used_store_pickles(store):
    store.upload("f", b"x")
    copy = pickle.loads(pickle.dumps(store))
    assert (copy.identity, fetch(copy, "f")[1]) == (store.identity, b"x")
