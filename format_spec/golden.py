"""The options and samples of each dataset in golden/.

`python golden.py FOLDER` writes them with whichever `streaming` package is installed.
"""

import sys
from decimal import Decimal

import numpy as np
from PIL import Image

INTEGERS = ["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
FLOATS = ["float16", "float32", "float64"]


def by_encoding(i):
    """Sample `i` of a dataset whose columns are named after their encodings."""
    image = Image.frombytes("RGB", (2, i + 1), bytes(range(6 * (i + 1))))
    return {
        "bytes": bytes(range(i)),
        "str": "aé語😀"[: 2 * i],
        "int": [-(2**63), 0, 2**63 - 1][i],
        **{t: np.dtype(t).type([np.iinfo(t).min, 1, np.iinfo(t).max][i]) for t in INTEGERS},
        **{t: np.dtype(t).type([-0.0, 0.1, np.inf][i]) for t in FLOATS},
        "str_int": (-10) ** (15 * i),
        "str_float": [0.1, -1e300, 5.0][i],
        "str_decimal": Decimal(["1.10", "-0", "1E+40"][i]),
        "json": [None, {"z": "é", "a": [1, 2.5, True]}, "text"][i],
        "ndarray": np.arange([3, 256, 4][i], dtype=["int16", "uint8", "float64"][i]),
        "ndarray:int32": np.arange(6, dtype="int32").reshape([(6,), (2, 3), (1, 3, 2)][i]),
        "ndarray:float32:2,2": np.full((2, 2), i / 2, "float32"),
        "pil": image,
        "list[pil]": [image.convert("L")] * i,
    }


TEXT = {"id": "int", "text": "str"}
LINES = [{"id": i, "text": f"line {i} " * i} for i in range(12)]

DATASETS = {
    "empty": ({"columns": TEXT}, []),
    "minimal": (
        {"columns": {"word": "str", "id": "uint16"}},
        [{"word": "née", "id": np.uint16(7)}],
    ),
    "encodings": (
        {"columns": {name: name for name in by_encoding(0)}, "hashes": ["sha1", "xxh3_64"]},
        [by_encoding(i) for i in range(3)],
    ),
    "oversized": ({"columns": TEXT, "size_limit": 256}, [{"id": 0, "text": "x" * 300}, *LINES[:5]]),
    **{
        codec: (
            {"columns": TEXT, "compression": codec, "hashes": ["xxh64"], "size_limit": 700},
            LINES,
        )
        for codec in ["br", "bz2", "gz", "snappy", "zstd"]
    },
}


def write(out, options, samples):
    from streaming import MDSWriter

    with MDSWriter(out=str(out), **options) as writer:
        for sample in samples:
            writer.write(sample)


if __name__ == "__main__":
    for name, (options, samples) in DATASETS.items():
        write(f"{sys.argv[1]}/{name}", options, samples)
