import io
import json
import os
from base64 import b64decode
from decimal import Decimal

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from streaming.storage import open_store
from streaming_writer import export, head, merge
from streaming_writer.commands import exporting, parquet
from tests.commands.helpers import read, strict_lines, write_samples
from tests.datasets import sample, write
from tests.format.cases import CASES


def rows_of(data, name):
    if name.endswith(".jsonl"):
        return strict_lines(data.decode())
    return pq.read_table(io.BytesIO(data)).to_pylist()


def same(found, value, as_text):
    if isinstance(value, Image.Image):
        image = Image.open(io.BytesIO(b64decode(found) if as_text else found))
        return (image.mode, image.tobytes()) == (value.mode, value.tobytes())
    if isinstance(value, list) and value and isinstance(value[0], Image.Image):
        return all(same(a, b, as_text) for a, b in zip(found, value, strict=True))
    if isinstance(value, bytes):
        return (b64decode(found) if as_text else found) == value
    if isinstance(value, np.ndarray | np.generic | float):
        value = np.asarray(value)
        if value.ndim and isinstance(found, str):  # The column's arrays differ in depth.
            found = json.loads(found)
        return np.array_equal(np.array(found, value.dtype), value, equal_nan=True)
    if isinstance(value, Decimal) or (isinstance(value, int) and isinstance(found, str)):
        return found == str(value)
    return found == value


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize(
    "case",
    ["encodings", "empty", "oversized", "arrays", "lossless-images", "jpeg", "payloads", "numbers"],
)
def test_every_encoding_survives(tmp_path, case, name):
    options, samples = CASES[case]
    data = write_samples(tmp_path / "d", samples=samples, **options)
    export(data, tmp_path / name)
    rows = rows_of(read(tmp_path, name), name)
    for row, expected in zip(rows, head(data, 1000), strict=True):
        assert list(row) == list(expected)
        for column, value in expected.items():
            found = row[column]
            if options["columns"][column] == "json":
                found = json.loads(found) if name == "out.parquet" else found
                assert found == json.loads(json.dumps(value), parse_constant=str)
            else:
                assert same(found, value, name == "out.jsonl"), column


def test_parquet_widens_a_column_that_changes(tmp_path):
    first = {"a": np.ones(2, "int8"), "b": np.ones(1, "int8")}
    later = {"a": np.array([2**40]), "b": np.ones((1, 2), "int8")}
    write_samples(tmp_path / "d/0", {"a": "ndarray", "b": "ndarray"}, [first, later])
    write(tmp_path / "d/1", 1)
    merge(tmp_path / "d", allow_mixed_columns=True)
    export(tmp_path / "d", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "a": [[1, 1], [2**40], None],
        "b": ["[1]", "[[1, 1]]", None],
        "id": [None, None, 0],
        "text": [None, None, "0/"],
    }


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(exporting, "FILE_BYTES", 4000)
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1000)


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_parts_hold_every_sample_in_order(root, format, small_files):
    result = export(write(f"{root}/d", 600, compression="gz"), f"{root}/out", format=format)
    names = [os.path.basename(url) for url in result.files]
    rows = [row for name in names for row in rows_of(read(f"{root}/out", name), name)]
    assert len(names) > 2 and rows == [sample(n) for n in range(600)]
    if format == "parquet":
        assert pq.ParquetFile(io.BytesIO(read(f"{root}/out", names[0]))).num_row_groups > 1


@pytest.mark.parametrize("name", ["out", "out.jsonl", "out.parquet"])
def test_nothing_is_overwritten_or_left_half_written(mds, root, name, small_files):
    data = write(f"{root}/d", 600)
    assert mds("export", data, f"{root}/{name}").error is None
    shard = "shard.00015.mds"
    open_store(data).upload(shard, read(data, shard)[:-1] + b"x")
    before = dict(open_store(root).files())
    assert "exists" in mds("export", data, f"{root}/{name}").error
    assert shard in mds("export", data, f"{root}/new-{name}").error
    assert dict(open_store(root).files()) == before


def test_an_unknown_format_is_refused(mds):
    assert "Cannot write .csv" in mds("export", write("d", 1), "out.csv").error
