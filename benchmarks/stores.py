"""S3 servers on loopback: moto, which is written for tests, and SeaweedFS, a real store."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KEY, SECRET = "MADEUPKEY", "made-up-secret"


def environment(endpoint: str) -> dict[str, str]:
    """Variables with which an S3 client talks to that endpoint, and looks nowhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def storage_options(endpoint: str) -> dict[str, Any]:
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def _moto(port: int, folder: Path) -> list[str]:
    return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]


def _seaweedfs(port: int, folder: Path) -> list[str]:
    if shutil.which("weed") is None:
        sys.exit("SeaweedFS's `weed` is not on the PATH. conda-forge has it, as seaweedfs.")
    user = {
        "name": "trainer",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    others = [
        f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")
    ]
    spare = [free for free in _free_ports(8) if free != port]
    flags = dict(zip([*others, "s3.port.grpc"], spare, strict=False)) | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "filer.localSocket": folder / "filer.sock",
        "s3.localSocket": folder / "s3.sock",
        "s3.config": folder / "s3.json",
        "s3.port": port,
        "s3.port.iceberg": 0,
    }
    return ["weed", "server", "-s3", *(f"-{flag}={value}" for flag, value in flags.items())]


SERVERS = {"moto": _moto, "seaweedfs": _seaweedfs}


@contextlib.contextmanager
def s3_server(kind: str, bucket: str = "runs") -> Iterator[Any]:
    """A server with that bucket, which this process's variables then name. Gives a client."""
    import s3fs

    (port,) = _free_ports(1)
    os.environ.update(environment(endpoint := f"http://127.0.0.1:{port}"))
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w+") as log:
        # A real one has cores of its own, so this one gives way to training.
        command = ["nice", "-n", "19", *SERVERS[kind](port, Path(name))]
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=name)
        try:
            client = s3fs.S3FileSystem(**storage_options(endpoint), use_listings_cache=False)
            deadline = time.monotonic() + 120
            while not _serves(client, port, bucket):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{kind} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.2)
            yield client
        finally:
            server.kill()
            server.wait()


def _serves(client: Any, port: int, bucket: str) -> bool:
    try:
        socket.create_connection(("127.0.0.1", port)).close()
        client.makedirs(bucket, exist_ok=True)
        client.pipe_file(f"{bucket}/ready", b"x" * 4096)
    except OSError:
        return False
    return True
