import pytest

from tests.faults.server import FaultServer


@pytest.fixture
def fault_server(tmp_path, monkeypatch):
    """Serves the folder `root / "bucket"` as s3://bucket, with the environment set to reach it."""
    with FaultServer(tmp_path / "buckets") as server:
        monkeypatch.setenv("S3_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server
