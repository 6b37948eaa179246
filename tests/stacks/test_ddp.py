"""examples/train_ddp.py under real torchrun, with a record of every id trained on."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.datasets import flat, write

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[2]
SAMPLES, BATCH, STEPS_PER_EPOCH = 157, 24, 6  # The 13 left over fill a batch, but not a step.
STEPS = list(range(1, 2 * STEPS_PER_EPOCH + 1))
AWKWARD_COUNTS = [1, 11, 23, 24, 25, 47, 50]
COMMON = ["--checkpoint=unused", f"--global-batch={BATCH}", "--checkpoint-every=2", "--workers=0"]
COMMON += ["--dropout=0", "--lanes=2", "--timeout=200"]
NOISY = {"dropout": 0.3, "workers": 2}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def stop(process):
    """Also what a shell script has started. torchrun passes the signal on to its ranks."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


def finish(commands, log, environment):
    """Runs the commands side by side, and gives their exit codes."""
    with ExitStack() as stack:
        output, processes = stack.enter_context(log.open("a")), []
        for command in commands:
            options = {"stdout": output, "stderr": output, "cwd": ROOT}
            options |= {"env": os.environ | LOOPBACK | environment, "start_new_session": True}
            processes.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(stop, processes[-1])
        return [process.wait(400) for process in processes]


def torchrun(data, ranks_by_node, runs, restarts=0, dies=False):
    folder, port = data.parent, free_port()
    runs = [{"args": {}} | run | {"folder": str(folder / name)} for name, run in runs.items()]
    for run in runs:
        Path(run["folder"]).mkdir(exist_ok=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(ranks_by_node)}"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    launcher += ["--local-addr=127.0.0.1", f"--max-restarts={restarts}"]
    script = [Path(__file__).with_name("ddp_witness.py"), f"--remote={data}", *COMMON]
    commands = [[*launcher, f"--nproc-per-node={ranks}", *script] for ranks in ranks_by_node]
    environment = {"WITNESS": json.dumps(runs), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    codes = finish(commands, log := folder / f"{port}.log", environment)
    assert any(codes) == dies, log.read_text()


def notes(folder, ranks, restart=0):
    """By step, the notes of all ranks. A step that some rank did not take is left out."""
    steps = defaultdict(list)
    for path in sorted(folder.glob(f"{ranks}-{restart}.*.jsonl")):
        for note in map(json.loads, path.read_text().splitlines()):
            steps[note["step"]].append(note)
    return {step: found for step, found in steps.items() if len(found) == ranks}


def ids(steps):
    return {n: sorted(flat(flat(note["ids"] for note in step))) for n, step in steps.items()}


def losses(steps):
    return [np.mean([note["losses"] for note in step]) for step in steps.values()]


def weights(folder):
    return torch.load(folder / "run.pt")["model"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("ddp") / "data", SAMPLES)


@pytest.fixture(scope="module")
def one(data):
    """One process that takes each global batch whole."""
    torchrun(data, [1], {"one": {"args": {"accumulate": 1}}})
    return notes(data.parent / "one", 1)


@pytest.fixture(scope="module")
def two(data):
    runs = {"two": {}, "calm": {"args": NOISY}, "killed": {"args": NOISY, "kill": [1, 10]}}
    torchrun(data, [2], runs, restarts=1)
    return notes(data.parent / "two", 2)


@pytest.fixture(scope="module")
def four(data):
    runs = {"four": {}}
    for count in AWKWARD_COUNTS:
        remote = str(write(data.parent / f"data{count}", count))
        runs[f"count{count}"] = {"args": {"remote": remote}}
    torchrun(data, [4], runs | {"shrunk": {"kill": [2, 4]}}, dies=True)
    return notes(data.parent / "four", 4)


def test_each_epoch_trains_on_different_samples_in_a_new_order(one):
    steps = list(ids(one).values())
    assert list(one) == STEPS
    first, second = flat(steps[:STEPS_PER_EPOCH]), flat(steps[STEPS_PER_EPOCH:])
    assert len(set(first)) == len(set(second)) == len(first) == STEPS_PER_EPOCH * BATCH
    assert first != second
    assert losses(one)[-1] < 0.8 * losses(one)[0]


@pytest.mark.parametrize("ranks", ["two", "four"])
def test_gradient_and_loss_curve_are_those_of_one_process(one, ranks, request):
    several = request.getfixturevalue(ranks)
    assert ids(several) == ids(one)
    assert np.abs(one[1][0]["gradient"]).max() > 0.01
    for note in several[1]:
        np.testing.assert_allclose(note["gradient"], one[1][0]["gradient"], rtol=1e-4, atol=1e-5)
        assert note["synced"] == [False, True]
    np.testing.assert_allclose(losses(several), losses(one), rtol=1e-4)


def test_a_restart_after_a_kill_ends_with_the_weights_of_a_calm_run(data, two):
    calm, killed = data.parent / "calm", data.parent / "killed"
    before, after = ids(notes(killed, 2)), ids(notes(killed, 2, restart=1))
    assert (list(before), list(after)) == (STEPS[:9], STEPS[8:])
    assert before | after == ids(notes(calm, 2))
    torch.testing.assert_close(weights(killed), weights(calm), rtol=0, atol=0)
    assert losses(notes(calm, 2)) != losses(two), "dropout must make the random state matter"


def test_a_restart_on_fewer_ranks_and_uneven_nodes_repeats_and_skips_nothing(data, one, four):
    folder = data.parent / "shrunk"
    before = ids(notes(folder, 4))
    assert (list(before), torch.load(folder / "run.pt")["step"]) == ([1, 2, 3], 2)
    torchrun(data, [2, 1], {"shrunk": {}})
    after = notes(folder, 3)
    assert list(after) == STEPS[2:]
    assert before | ids(after) == ids(one)
    np.testing.assert_allclose(losses(after), losses(one)[2:], rtol=1e-4)


@pytest.mark.parametrize("count", AWKWARD_COUNTS)
def test_no_rank_waits_at_the_end_of_an_epoch(data, four, count):
    folder, per_epoch = data.parent / f"count{count}", count // BATCH
    saved, steps = torch.load(folder / "run.pt"), list(ids(notes(folder, 4)).values())
    assert (saved["epoch"], saved["step"], len(steps)) == (2, 2 * per_epoch, 2 * per_epoch)
    for epoch in (steps[:per_epoch], steps[per_epoch:]):
        assert len(set(flat(epoch))) == per_epoch * BATCH


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=0
SLURM_PROCID=0 "$@" & first=$!
SLURM_PROCID=1 "$@" && wait $first
"""


def test_the_sbatch_file_trains(data, one, tmp_path):
    """Slurm's two commands are stand-ins, for two nodes on loopback. torchrun is real."""
    for name, body in {"srun": SRUN, "scontrol": "#!/bin/bash\necho $3 | tr , '\\n'\n"}.items():
        (tmp_path / name).write_text(body)
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "127.0.0.1,127.0.0.2",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_PER_TASK": "1",
        "RANKS_PER_NODE": "1",
        "RENDEZVOUS_PORT": str(free_port()),
    }
    command = ["bash", "examples/train.sbatch", *COMMON, "--remote", data]
    command += ["--cache", tmp_path / "cache", "--checkpoint", tmp_path / "run.pt"]
    log = tmp_path / "log"
    assert finish([command], log, environment) == [0], log.read_text()
    assert len(torch.load(tmp_path / "run.pt")["random"]) == 2, "one random state for each rank"
    lines = [line for line in log.read_text().splitlines() if line.startswith("epoch ")]
    np.testing.assert_allclose([float(line.split()[-1]) for line in lines], losses(one), rtol=1e-4)
