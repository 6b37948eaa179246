import os
from pathlib import Path

import pytest

from streaming.storage import StoreError, TransientError, is_url, join, open_store


def test_every_spelling_of_a_folder_is_one_store(tmp_path):
    folder = tmp_path / "a b"
    spellings = [folder, f"{folder}/", folder.as_uri(), f"file://localhost{folder}"]
    assert {open_store(spelling).root for spelling in spellings} == {folder.resolve()}
    assert open_store(join(folder.as_uri(), "50%25")).root == folder.resolve() / "50%25"


def test_urls_and_paths_are_told_apart_and_joined():
    assert all(map(is_url, ["s3://b", "S3://b", "gs://b", "file:///a", "dbfs:/a"]))
    assert not any(map(is_url, ["a", "/a/s3://b", "12:30", Path("a")]))
    assert join("s3://b/x/", "train") == join("s3://b/x", "/train/") == "s3://b/x/train"
    assert join(Path("a"), None) == "a"


@pytest.mark.parametrize(
    "location",
    ["", "s3://", "s3://me:secret@b/x", "gs://me:secret@b", "file://host/a", Path("s3://b/x")],
)
def test_a_bad_location_is_refused_without_its_secret(location):
    with pytest.raises(ValueError) as raised:
        open_store(location)
    assert "secret" not in str(raised.value)


def test_the_endpoint_tells_stores_apart_without_its_password(monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", "http://me:secret@127.0.0.1:0/")
    assert open_store("s3://b/x/").identity == "s3://b/x at http://127.0.0.1:0"


def test_names_stay_inside_the_folder(tmp_path):
    (tmp_path / "outside").write_bytes(b"x")
    for name in ("../outside", str(tmp_path / "outside")):
        with pytest.raises(StoreError, match="inside"):
            open_store(tmp_path / "data").delete(name)


def test_a_file_that_shrinks_is_not_read_as_a_short_one(tmp_path):
    (tmp_path / "f").write_bytes(bytes(10))
    with open_store(tmp_path).open("f") as download:
        os.truncate(tmp_path / "f", 4)
        assert download.read(100) == bytes(4)
        with pytest.raises(TransientError, match="shrank"):
            download.read(100)


def test_a_failed_upload_leaves_nothing(tmp_path):
    (tmp_path / "taken" / "folder").mkdir(parents=True)
    with pytest.raises(StoreError, match="taken"):
        open_store(tmp_path).upload("taken", b"x")
    assert os.listdir(tmp_path) == ["taken"]
