import sys
from types import SimpleNamespace

import pytest

from streaming_writer.cli import main


@pytest.fixture
def mds(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in tmp_path. `error` is the message it exits with."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mds", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output, notes = capsys.readouterr()
        return SimpleNamespace(error=ended.value.code or None, output=output, notes=notes)

    return run


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "root")
