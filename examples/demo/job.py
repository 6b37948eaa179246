"""A torchrun job on simulated nodes: one launcher and one cache folder for each."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_DEADLINE_SECONDS = 200


class Topology(NamedTuple):
    nodes: int
    ranks_per_node: int
    workers: int
    batch_size: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def __str__(self) -> str:
        return ", ".join(f"{key.replace('_', ' ')} {n}" for key, n in self._asdict().items())


class Job:
    """Leaving its `with` block kills whatever is left of it."""

    def __init__(
        self, folder: Path, topology: Topology, arguments: list[str], hold_at: int | None = None
    ) -> None:
        self.topology = topology
        self._folder, self._arguments, self._hold_at = folder, arguments, hold_at
        self._launchers: list[subprocess.Popen[bytes]] = []
        self._processes: set[psutil.Process] = set()

    def __enter__(self) -> "Job":
        self._folder.mkdir()
        for node in range(self.topology.nodes):
            self._launch(node)
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def notes(self, kind: str) -> list[dict[str, Any]]:
        """What witness.py has written so far, less any line that it is in the middle of."""
        files = self._folder.glob(f"*.{kind}")
        return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]

    def wait_until_held(self) -> None:
        steps = self._hold_at * self.topology.ranks
        self._wait(lambda: len(self.notes("steps")) >= steps)

    def wait_until_finished(self) -> None:
        self._wait(lambda: all(launcher.poll() == 0 for launcher in self._launchers))

    def kill(self) -> int:
        """SIGKILL every process of the job, wait until they are gone, and return their number."""
        # torchrun gives each rank its own session, so a process group would miss them. Stopping
        # them first keeps any from starting a child, or from seeing another die.
        stopped: set[psutil.Process] = set()
        while fresh := self._alive() - stopped:
            for process in fresh:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped |= fresh
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for launcher in self._launchers:
            launcher.wait()
        deadline = time.monotonic() + 30
        while survivors := self._alive():
            if time.monotonic() > deadline:
                sys.exit(f"These processes outlived SIGKILL: {survivors}")
            time.sleep(0.05)
        return len(stopped)

    def _launch(self, node: int) -> None:
        # The nodes meet through files: torch's TCP store would listen on every interface.
        command = [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nnodes={self.topology.nodes}",
            f"--nproc-per-node={self.topology.ranks_per_node}",
            "--rdzv-backend=c10d",
            "--rdzv-conf=store_type=file",
            f"--rdzv-endpoint={self._folder / 'launchers'}",
            "--local-addr=127.0.0.1",
            f"--log-dir={self._folder / 'torchrun'}",
            str(Path(__file__).with_name("train.py")),
            f"--rendezvous=file://{self._folder / 'ranks'}",
            f"--cache={self._folder / f'cache-{node}'}",
            f"--batch-size={self.topology.batch_size}",
            f"--workers={self.topology.workers}",
            *self._arguments,
        ]
        environment = {
            **os.environ,
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "OMP_NUM_THREADS": "1",
            "DEMO_NOTES": str(self._folder),
            "DEMO_HOLD_AT": str(self._hold_at),
        }
        with (self._folder / "log").open("a") as log:
            launcher = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self._launchers.append(launcher)
        self._processes.add(psutil.Process(launcher.pid))

    def _alive(self) -> set[psutil.Process]:
        """Descendants are remembered, so that they are still found once their parent is dead."""
        alive = set()
        for process in list(self._processes):
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.add(process)
                    children = set(process.children()) - self._processes
                    self._processes |= children
                    alive |= children
        return alive

    def _wait(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while not done():
            failed = any(launcher.poll() for launcher in self._launchers)
            ended = not self._alive() and not done()
            if failed or ended or time.monotonic() > deadline:
                log = (self._folder / "log").read_text(errors="replace")
                sys.exit(f"{log}\nThe job {'ended early' if failed or ended else 'timed out'}.")
            time.sleep(0.25)
