"""Folders on a disk and on an S3 server, which tests look into without truestep's help."""

import logging
import socket
import threading

import fsspec
from werkzeug.serving import make_server

import truestep as ts
from benchmarks import stores
from truestep.checkpoint import read_weights


class S3Server:
    """moto on loopback, in this process.

    Attributes:
        fault: Given each request's method and path. It returns None to serve the request, a
            status such as "503 Slow Down" to answer with, or "drop" to cut the connection.
    """

    def __init__(self):
        from moto.server import create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self.fault = create_backend_app("s3"), None
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def _answer(self, request, respond):
        path = f"{request['PATH_INFO']}?{request['QUERY_STRING']}".rstrip("?")
        status = self.fault and self.fault(request["REQUEST_METHOD"], path)
        if not status:
            return self._moto(request, respond)
        if status == "drop":
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        code = status[4:].replace(" ", "")
        respond(status, [("Content-Type", "application/xml")])
        # Real stores repeat the key's id, and a careless proxy might repeat more.
        text = f"{code} for {stores.KEY}, {stores.SECRET}"
        return [f"<Error><Code>{code}</Code><Message>{text}</Message></Error>".encode()]

    def options(self):
        """Making a client is slow, so tests share one. It leaves all retrying to truestep."""
        once = {"retries": {"total_max_attempts": 1}}
        shared = {"skip_instance_cache": False, "use_listings_cache": False}
        return stores.storage_options(self.endpoint) | shared | {"config_kwargs": once}


class Place:
    """A path or a URL, with the few operations of a `Path` that the tests use."""

    def __init__(self, location, options=None):
        self.location, self.options = location, options
        self.path = fsspec.core.strip_protocol(str(location))

    @property
    def fs(self):
        return fsspec.url_to_fs(str(self.location), **self.options or {})[0]

    def __truediv__(self, name):
        inner = (
            f"{self.location}/{name}" if isinstance(self.location, str) else self.location / name
        )
        return Place(inner, self.options)

    def checkpoint(self, **options):
        return ts.Checkpoint(self.location, storage_options=self.options, **options)

    def weights(self, **options):
        return read_weights(self.location, storage_options=self.options, **options)

    def read_bytes(self):
        return self.fs.cat_file(self.path)

    def write_bytes(self, data):
        if not isinstance(self.location, str):
            self.location.parent.mkdir(parents=True, exist_ok=True)
        self.fs.pipe_file(self.path, data)

    def unlink(self):
        self.fs.rm_file(self.path)

    def files(self):
        names = (name.removeprefix(f"{self.path}/") for name in self.fs.find(self.path))
        return [name for name in names if not name.endswith(".lock")]

    def listing(self):
        if not isinstance(self.location, str):
            return sorted(path.name for path in self.location.iterdir() if path.name != ".lock")
        return sorted({name.partition("/")[0] for name in self.files()})

    def steps(self):
        return [int(name.removeprefix("step-")) for name in self.listing()]

    def contents(self):
        return {name: (self / name).read_bytes() for name in self.files()}

    def fill(self, contents):
        for name, data in contents.items():
            (self / name).write_bytes(data)
        return self
