import pytest


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "root")
