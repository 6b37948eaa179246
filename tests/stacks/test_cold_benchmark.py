import subprocess
import sys

from tests.minio import PROGRAM, SERVERS
from tests.support import skip_or_fail


def test_the_cold_benchmark_runs(tmp_path):
    if not PROGRAM.exists():
        skip_or_fail("MinIO is not installed: run `make servers`")
    options = "--samples 256 --repeats 1 --no-tune --links slow --data zstd --peers --scratch"
    command = [sys.executable, "-m", "benchmarks.cold", *options.split(), tmp_path]
    done = subprocess.run(command, cwd=SERVERS.parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    verdicts = [row for row in done.stdout.splitlines() if row.endswith(("met |", "MISSED |"))]
    assert len(verdicts) == 5
    assert "| slow | zstd | bare download |" in done.stdout
