import uuid

import pytest

from benchmarks import stores
from support.stores import Place, S3Server
from truestep.checkpoint.storage import client


@pytest.fixture(scope="session")
def running_s3():
    server = S3Server()
    yield server
    server.close()


@pytest.fixture
def s3(running_s3, monkeypatch):
    """The server, which every S3 client of this test is pointed at."""
    for name, value in stores.environment(running_s3.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(client, "SILENT_SECONDS", 300)  # A busy machine makes this server slow.
    yield running_s3
    running_s3.fault = None


@pytest.fixture
def bucket(s3):
    """An empty bucket."""
    place = Place(f"s3://{uuid.uuid4().hex}", s3.options())
    place.fs.mkdir(place.path)
    return place


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    """A folder that does not exist yet, of each kind."""
    parent = Place(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")
    return parent / "run"
