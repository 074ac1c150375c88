"""A mock of the Hugging Face Hub on loopback, which serves data sets from folders."""

import hashlib
import json
import re
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`downloads` lists the files that were fetched."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.downloads, self.is_down = {}, [], False

    def push(self, name, folder):
        """Make the files in `folder` the newest commit of the data set `name`."""
        paths = sorted(filter(lambda path: path.is_file(), folder.rglob("*")))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name, commit] = self.commits[name, "main"] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pattern = r"(/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if self.server.is_down:
            return self.answer(503)
        _, name, action, revision, path = match.groups() if match else [None] * 5
        if (name, revision or "main") not in self.server.commits:
            fault = "Revision" if (name, "main") in self.server.commits else "Repo"
            return self.answer(404, **{"X-Error-Code": f"{fault}NotFound"})
        commit, files = self.server.commits[name, revision or "main"]
        path, found = unquote(path or ""), {"X-Repo-Commit": commit}
        entries = {
            file: {"type": "file", "path": file, "size": len(data), "oid": _oid(data)}
            for file, data in files.items()
        }
        for folder in {file[: at.start()] for file in files for at in re.finditer("/", file)}:
            entries[folder] = {"type": "directory", "path": folder, "oid": commit}
        if action in (None, "revision"):
            return self.answer(200, {"id": name, "sha": commit})
        if action == "paths-info":
            asked = [unquote(each) for each in re.findall(r"paths=([^&]*)", body)]
            return self.answer(200, [entries[each] for each in asked if each in entries])
        if action == "tree" and (not path or (path in entries and path not in files)):
            start, is_deep = f"{path}/".lstrip("/"), "recursive=true" in self.path.lower()
            below = [each for each in sorted(entries) if each.startswith(start)]
            shown = [each for each in below if is_deep or "/" not in each[len(start) :]]
            return self.answer(200, [entries[each] for each in shown])
        if action == "resolve" and path in files:
            if self.command == "GET":
                self.server.downloads.append(path)
            return self.answer(200, files[path], ETag=f'"{_oid(files[path])}"', **found)
        return self.answer(404, **{"X-Error-Code": "EntryNotFound"}, **found)

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(cache):
    """Point `datasets` and `huggingface_hub` in this process at a new `Hub`, and at `cache`.

    `datasets` is kept from its two other hosts, which count downloads and describe data sets.
    """
    import datasets.config
    from huggingface_hub import constants

    with Hub() as hub, ExitStack() as stack:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(hub.shutdown)
        files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for patch in (
            mock.patch.dict("os.environ", HF_DATASETS_CACHE=str(cache), NO_PROXY="127.0.0.1"),
            mock.patch.multiple(
                constants,
                ENDPOINT=hub.url,
                HUGGINGFACE_CO_URL_TEMPLATE=files,
                HF_HUB_CACHE=str(cache / "hub"),
                HF_HUB_OFFLINE=False,
                HF_HUB_DISABLE_TELEMETRY=True,
                HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            ),
            mock.patch.multiple(
                datasets.config,
                HF_ENDPOINT=hub.url,
                HUB_DATASETS_URL=hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                HF_DATASETS_CACHE=cache,
                DOWNLOADED_DATASETS_PATH=cache / "downloads",
                EXTRACTED_DATASETS_PATH=cache / "extracted",
                HF_HUB_OFFLINE=False,
                HF_UPDATE_DOWNLOAD_COUNTS=False,
                USE_PARQUET_EXPORT=False,
            ),
        ):
            stack.enter_context(patch)
        yield hub
