"""Decoding by column gives what default_collate gives sample by sample."""

import tempfile

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype
from torch.utils.data import default_collate

from streaming import LocalDataset, MDSWriter, StreamingDataLoader, StreamingDataset

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "float32", "float64"]
VALUES = {
    "int": st.integers(-(2**63), 2**63 - 1),
    "str": st.text(max_size=5),
    "bytes": st.binary(max_size=5),
    "str_int": st.integers(-99, 99),
    "str_float": st.floats(),
    "json": st.fixed_dictionaries({"a": st.integers(0, 9), "b": st.text(max_size=2)}),
    "ndarray": arrays("int16", (2, 3)),
    "ndarray:int32": arrays("int32", st.integers(2, 3)),
    # default_collate raises for uint64 scalars, so there is nothing to compare them with.
    **{dtype: from_dtype(np.dtype(dtype)) for dtype in DTYPES if dtype != "uint64"},
    **{f"ndarray:{dtype}:2,2": arrays(dtype, (2, 2)) for dtype in DTYPES},
}


def outcome(batches):
    """Everything that tells two lists of batches apart, or that collating them fails."""

    def described(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, value.is_contiguous(), value.numpy().tobytes()
        if isinstance(value, dict):
            return [(name, described(item)) for name, item in value.items()]
        return type(value), value

    try:
        return [described(batch) for batch in batches]
    except RuntimeError as error:
        return str(error)


@settings(max_examples=150)
@given(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=4), st.data())
def test_both_paths_give_equal_batches(encodings, data):
    columns = {f"c{number}": encoding for number, encoding in enumerate(encodings)}
    row = st.fixed_dictionaries({name: VALUES[encoding] for name, encoding in columns.items()})
    samples = data.draw(st.lists(row, min_size=1, max_size=7))
    with tempfile.TemporaryDirectory() as folder:
        with MDSWriter(columns=columns, out=folder, size_limit=500) as writer:
            for sample in samples:
                writer.write(sample)
        stored = LocalDataset(folder)
        expected = (default_collate(stored[at : at + 3]) for at in range(0, len(samples), 3))
        assert outcome(StreamingDataLoader(StreamingDataset(local=folder), 3)) == outcome(expected)


def test_values_own_their_memory(tmp_path):
    with MDSWriter(columns={"x": "ndarray:int32"}, out=tmp_path / "data") as writer:
        for _ in range(4):
            writer.write({"x": np.ones(3, np.int32)})
    dataset = StreamingDataset(local=tmp_path / "data")
    for _ in range(2):
        for source in (dataset, StreamingDataLoader(dataset, 2), dataset[:]):
            for item in source:
                assert (item["x"] == 1).all()
                item["x"] += 1
