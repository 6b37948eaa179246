"""moto's S3 on loopback. Prints its port, logs each GET to a file, and ends with its stdin."""

import logging
import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import make_server


def serve(log_path):
    s3 = create_backend_app("s3")

    def logged(environ, start_response):
        if environ["REQUEST_METHOD"] == "GET":
            with open(log_path, "ab") as log:
                log.write(environ["PATH_INFO"].encode("latin-1") + b"\n")
        return s3(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, logged, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    serve(sys.argv[1])
