"""The ranks that Lightning's and accelerate's own launchers start, before and after their group."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from tests.datasets import flat, write
from tests.support import skip_or_fail

SAMPLES = 120
START = """
import json
from streaming import StreamingDataLoader, StreamingDataset, World, check_consistency

loader = StreamingDataLoader(StreamingDataset(local="data", shuffle=True), 5)
next(iter(loader))  # As users do, to look at a batch.

def read(rank, before):
    ids = [number for batch in loader for number in batch["id"].tolist()]
    check_consistency(loader)
    with open(f"{rank}.json", "x") as file:
        json.dump([[before.rank, before.num_ranks], World.detect().rank, ids], file)
"""
SCRIPTS = {
    "lightning": """
from lightning.fabric import Fabric

before = World.detect()
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
read(fabric.global_rank, before)
fabric.barrier()
""",
    "accelerate": """
from accelerate import Accelerator, debug_launcher

def main():
    before, accelerator = World.detect(), Accelerator()
    read(accelerator.process_index, before)
    accelerator.wait_for_everyone()

debug_launcher(main, num_processes=2)
""",
}


@pytest.mark.parametrize(("package", "first"), [("lightning", [0, 1]), ("accelerate", [0, 2])])
def test_ranks_know_their_place_and_read_every_sample_once(tmp_path, package, first):
    """Lightning's first process is alone until it launches the others."""
    if not importlib.util.find_spec(package):
        skip_or_fail(f"{package} is not installed")
    write(tmp_path / "data", SAMPLES)
    (tmp_path / "job.py").write_text(START + SCRIPTS[package])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "job.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=200)
    notes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    before, after, parts = zip(*notes, strict=True)
    assert (before, after) == ((first, [1, 2]), (0, 1))
    assert sorted(flat(parts)) == list(range(SAMPLES))
