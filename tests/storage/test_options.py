"""Options, secrets and deadlines."""

import logging
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from streaming.storage import StoreError, TransientError, join, open_store


@pytest.fixture
def server():
    """Sends 30 pieces of `piece` bytes, over 1.5 s."""
    state = SimpleNamespace(status=200, piece=0, headers=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.headers = self.headers
            self.send_response(state.status)
            self.send_header("Content-Length", 30 * state.piece)
            self.end_headers()
            with suppress(OSError):
                for _ in range(30 if state.piece else 0):
                    self.wfile.write(bytes(state.piece))
                    time.sleep(0.05)

        do_PUT = do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        state.host = f"127.0.0.1:{httpd.server_port}"
        yield state
        httpd.shutdown()


@pytest.mark.parametrize("kind", ["s3", "http"])
def test_a_trickle_is_silence_but_a_slow_link_is_not(server, kind):
    url = f"http://{server.host}"
    url, options = ("s3://b", {"endpoint_url": url}) if kind == "s3" else (url, None)
    store = open_store(url, timeout=0.7, options=options)
    server.piece = 1
    with pytest.raises(TransientError, match="silent"), store.open("f") as download:
        list(iter(lambda: download.read(1 << 20), b""))
    server.piece = 1024
    with store.open("f") as download:
        pieces = list(iter(lambda: download.read(1 << 20), b""))
    assert len(pieces) > 1 and b"".join(pieces) == bytes(30 * 1024)


def test_s3_options_and_variables_reach_the_request(server, monkeypatch):
    monkeypatch.setenv("S3_CANNED_ACL", "private")
    monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "a, b")
    options = {"endpoint_url": f"http://{server.host}", "anon": True}
    options["s3_additional_kwargs"] = {"ServerSideEncryption": "aws:kms"}
    open_store("s3://b", options=options).upload("f", b"")
    names = ["x-amz-acl", "x-amz-request-payer", "x-amz-server-side-encryption", "Authorization"]
    assert [server.headers[name] for name in names] == ["private", "requester", "aws:kms", None]
    with pytest.raises(ValueError, match="no option 'endpoint'"):
        open_store("s3://b", options={"endpoint": "x"})


def test_secrets_stay_out_of_errors_logs_and_names(server, serve, caplog):
    caplog.set_level(logging.DEBUG)
    server.status = 403
    s3 = {"endpoint_url": f"http://{server.host}", "key": "k", "secret": "hush1", "token": "hush2"}
    s3["s3_additional_kwargs"] = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "hush" * 8}
    port, folder = serve("sftp")
    ssh = {"allow_agent": False, "look_for_keys": False}
    for url, options in [
        ("s3://b", s3),
        (join(f"http://me:hush3@{server.host}/x?token=hush4", "train"), None),
        (f"sftp://me:hush5@127.0.0.1:{port}/x", {**ssh, "known_hosts": str(folder / "hosts")}),
        (f"sftp://me:hush-hush@127.0.0.1:{port}/unknown-host", ssh),
    ]:
        store = open_store(url, options=options)
        with pytest.raises(StoreError, match="access denied") as raised:
            store.stat("f")
        assert raised.value.__cause__ is raised.value.__context__ is None
        assert "hush" not in f"{raised.value} {store!r} {store.url} {store.identity} {caplog.text}"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ocifs", None)
    with pytest.raises(ImportError, match="'oci' extra"):
        open_store("oci://bucket@space/x")
    with pytest.raises(ValueError, match="s3://"):
        open_store("alipan:///x")


def test_any_fsspec_protocol_works_and_has_a_deadline(monkeypatch, tmp_path):
    from fsspec.implementations.memory import MemoryFileSystem

    url = f"memory://{tmp_path.name}"
    open_store(url).upload("a/f", b"x")
    assert dict(open_store(url).files()) == {"a/f": open_store(url).stat("a/f")}
    over = threading.Event()
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *args: over.wait(30))
    with pytest.raises(TransientError, match="silent"):
        open_store(url, timeout=0.1).stat("a/f")
    over.set()


def test_two_endpoints_are_two_stores(s3, serve):
    other = open_store("s3://data", options=serve("minio"))
    other.upload("only-here", b"x")
    assert other.identity != open_store("s3://data").identity
    with pytest.raises(FileNotFoundError):
        open_store("s3://data").stat("only-here")
