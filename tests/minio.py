"""A real MinIO on loopback. `make servers` installs it."""

import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import skip_or_fail

SERVERS = Path(__file__).parent.parent / ".venv-servers"
PROGRAM = SERVERS / "minio/bin/minio"
KEY, SECRET = "dummy-user", "dummy-password"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_minio(folder):
    """Yields the `storage_options` that reach it."""
    if not PROGRAM.exists():
        skip_or_fail("MinIO is not installed: run `make servers`")
    address = f"127.0.0.1:{free_port()}"
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()}
    environment |= {"PATH": os.environ["PATH"], "HOME": str(folder)}
    command = [PROGRAM, "server", "--quiet", "--address", address, Path(folder, "data")]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 60
            while True:
                with suppress(OSError):
                    opener.open(f"http://{address}/minio/health/cluster", timeout=5).close()
                    break
                assert server.poll() is None and time.monotonic() < deadline, "MinIO did not start"
                time.sleep(0.05)
            yield {"endpoint_url": f"http://{address}", "key": KEY, "secret": SECRET}
        finally:
            server.kill()
