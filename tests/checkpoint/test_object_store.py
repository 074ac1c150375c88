"""What only an object store does: it fails now and then, wants credentials, and has no locks."""

import collections
import contextlib
import itertools
import json
import logging
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest
import torch
from botocore.exceptions import NoCredentialsError
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import save

import truestep as ts
from benchmarks import stores
from support import tiny
from support.saving_runs import assert_resumes, run, trainer
from support.stores import Place
from support.tiny import assert_identical, batches, mlp
from truestep.checkpoint import InUse, Mirror, open_storage
from truestep.checkpoint.format import Reader, describe_file, write_manifest
from truestep.checkpoint.storage import client, lease, machine, object_calls
from truestep.checkpoint.store import Store


@pytest.fixture
def folder(bucket):
    return bucket / "run"


@pytest.fixture
def in_memory(tmp_path):
    return Place(f"memory://{tmp_path}/run")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(client, "FIRST_RETRY_SECONDS", client.RETRY_SECONDS)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def refusal(folder, kind=ts.CheckpointError):
    """All that Python prints of the error with which a run ends before its first step."""
    steps = tiny.Steps()
    with pytest.raises(kind) as caught:
        run(folder, 2, [steps])
    assert not steps.rows
    return "".join(traceback.format_exception(caught.value))


def test_a_url_is_never_taken_for_a_local_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = ts.Checkpoint(Path(folder.location))  # Its endpoint and keys are in variables.
    trainer().train(1, batches(2), callbacks=[checkpoint])
    assert (folder.steps(), list(tmp_path.iterdir())) == ([2], [])
    assert ts.Checkpoint(f"file://{tmp_path}/a").directory == tmp_path / "a"


def test_every_request_may_fail_once(s3, folder, caplog):
    seen, faults = collections.Counter(), ["500 Internal Error", "drop", "503 Slow Down"]

    def fail_the_first(method, path):
        seen[method, path] += 1
        return faults[len(seen) % 3] if seen[method, path] == 1 else None

    for after, until in ((0, 2), (2, 8)):
        s3.fault = fail_the_first
        assert_resumes(folder, after, until)
        seen.clear()
    s3.fault = None
    assert folder.steps() == [4, 6, 8]
    assert "Trying again" in caplog.text
    assert stores.SECRET not in caplog.text and stores.KEY not in caplog.text


def test_the_pauses_between_tries_grow(in_memory, monkeypatch):
    pauses, failures, ls = [], iter(range(8)), MemoryFileSystem.ls

    def failing(*args, **options):
        if next(failures, None) is not None:
            raise TimeoutError
        return ls(*args, **options)

    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.25)
    monkeypatch.setattr(client, "time", types.SimpleNamespace(sleep=pauses.append, monotonic=float))
    monkeypatch.setattr(MemoryFileSystem, "ls", failing)
    assert in_memory.checkpoint().latest_path is None
    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 8, 8]


@pytest.mark.parametrize("last_request", ["state.safetensors", "manifest.json"])
def test_a_store_that_stays_down_leaves_the_older_checkpoint(last_request, s3, folder, monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", 0.05)
    used, down = run(folder, 2, keep=1), threading.Event()

    def go_down(method, path):
        if (method, path.rpartition("/")[2]) == ("PUT", last_request):
            down.set()
        return "503 Service Unavailable" if down.is_set() else None

    s3.fault = go_down
    with pytest.raises(ts.CheckpointError, match=r"step-00000004: the store has failed.*intact"):
        run(folder, 4, going_on=used, keep=1)
    s3.fault = None
    assert folder.checkpoint().latest_path.endswith("step-00000002")
    assert_resumes(folder, after=2, until=3)
    assert folder.steps() == [2, 3]


@pytest.mark.parametrize("failing", ["list-type", "manifest.json", "state.safetensors"])
def test_a_failed_read_is_taken_for_neither_damage_nor_absence(failing, s3, folder, monkeypatch):
    run(folder, 2)
    before = folder.contents()
    for name in ("RETRY_SECONDS", "FIRST_RETRY_SECONDS"):
        monkeypatch.setattr(client, name, 0.05)
    s3.fault = lambda method, path: "500 Internal Error" if failing in path else None
    assert "the store has failed" in refusal(folder)
    s3.fault = None
    assert folder.contents() == before


def test_training_goes_on_during_an_upload_in_parts(s3, folder, monkeypatch):
    monkeypatch.setattr(object_calls, "PART_BYTES", 5 * 2**20)
    network, parts, trained_on = mlp(), [], threading.Event()
    network.register_buffer("table", torch.randn(11 * 2**18))

    def hold_parts(method, path):
        if "partNumber" in path:
            parts.append(trained_on.wait(60))

    s3.fault = hold_parts
    stop = tiny.Calls("on_train_end", lambda _: sys.exit(trained_on.set()))
    with pytest.raises(SystemExit):
        tiny.trainer_for(network).train(
            1,
            batches(3),
            max_steps=3,
            callbacks=[stop, folder.checkpoint(every_steps=2, every_epochs=None)],
        )
    assert parts == [True] * 3
    assert folder.weights()["table"].equal(network.table)


def test_what_a_killed_upload_left_is_cleared(folder):
    run(folder, 2)
    folder.fill({".writing-step-00000004": b"", "step-00000004/state.json": b"{}"})
    name, _, key = folder.path.partition("/")
    folder.fs.call_s3("create_multipart_upload", Bucket=name, Key=f"{key}/step-00000004/state")
    assert_resumes(folder, after=2, until=3)
    assert (folder.steps(), folder.fs.list_multipart_uploads(name)) == ([2, 3], [])


def test_the_temporary_files_of_a_killed_process_are_cleared(in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    machine._clear_after_the_killed.cache_clear()
    mine, no_pid = machine.machine_id(), 2**22 + 1
    kept = [f"truestep-{mine}-1-a", f"truestep-another-{no_pid}-a"]
    for name in (*kept, f"truestep-{mine}-{no_pid}-a"):
        (tmp_path / name).mkdir()
    run(in_memory, 2)
    assert {path.name for path in tmp_path.glob("truestep-*")} == set(kept)


def test_wrong_credentials_are_reported_without_being_shown(s3, folder, caplog):
    caplog.set_level(logging.DEBUG, "truestep")
    for denied in ({"GET", "HEAD", "PUT"}, {"PUT"}, {"DELETE"}):
        s3.fault = lambda method, path: "403 Access Denied" if method in denied else None  # noqa: B023
        shown = refusal(folder) + caplog.text
        assert "credentials are missing, wrong or lack a permission" in shown
        assert stores.SECRET not in shown and stores.KEY not in shown


def test_missing_credentials_are_reported_at_once(in_memory, monkeypatch, caplog):
    def without_credentials(*args, **options):
        raise NoCredentialsError

    monkeypatch.setattr(MemoryFileSystem, "ls", without_credentials)
    assert "Unable to locate credentials" in refusal(in_memory)
    assert "Trying again" not in caplog.text


def test_a_missing_bucket_is_reported_and_not_made(s3):
    folder = Place("s3://misspelt/run", s3.options())
    assert "the bucket 'misspelt' does not exist" in refusal(folder)
    assert not folder.fs.exists("misspelt")


def test_urls_that_cannot_work_are_refused(s3, monkeypatch):
    for url, message in {
        "s3://me:hidden@bucket/run": "holds a password",
        "s3://bucket/run?signature=hidden": "or a query",
        "s3://": "names no bucket",
        "s4://bucket/run": "Protocol not known",
    }.items():
        with pytest.raises(ts.InputError, match=message) as caught:
            ts.Checkpoint(url)
        assert "hidden" not in str(caught.value)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(ts.InputError, match=r"pip install 'truestep\[s3\]'"):
        ts.Checkpoint("s3://bucket/run")


@pytest.fixture
def silence(monkeypatch):
    """Makes the named methods of the store in memory hang, after calling `meanwhile`."""
    monkeypatch.setattr(client, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(client, "PING_SECONDS", 0.01)
    ended = threading.Event()

    def start(*methods, meanwhile=list):
        for name in methods:
            monkeypatch.setattr(
                MemoryFileSystem, name, lambda *_, **__: (meanwhile(), ended.wait())
            )

    yield start
    ended.set()


def test_a_silent_store_is_given_up_but_a_slow_call_is_not(in_memory, silence, monkeypatch):
    for name in ("FIRST_RETRY_SECONDS", "RETRY_SECONDS", "SILENT_SECONDS"):
        monkeypatch.setattr(client, name, 0.3)
    pings, cat_file = threading.Semaphore(0), MemoryFileSystem.cat_file

    def noting(*args):
        pings.release()
        return cat_file(*args)

    with monkeypatch.context() as patch:  # It takes at least twice the limit.
        patch.setattr(MemoryFileSystem, "cat_file", noting)
        patch.setattr(
            MemoryFileSystem, "ls", lambda *_, **__: [pings.acquire() for _ in range(60)][:0]
        )
        assert open_storage(in_memory.location).names() == []
    silence("ls", "cat_file")
    assert "the store has not answered" in refusal(in_memory)


@pytest.mark.parametrize("waiting_for", ["the store", "the lease"])
def test_sigterm_ends_the_wait_at_the_start(waiting_for, in_memory, silence, monkeypatch):
    def terminate(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    (in_memory / ".lock").write_bytes(lease_of(30))
    if waiting_for == "the store":
        pipe_file = MemoryFileSystem.pipe_file
        monkeypatch.setattr(
            MemoryFileSystem,
            "pipe_file",
            lambda *args: (
                silence("info", "modified", "cat_file", meanwhile=terminate),
                pipe_file(*args),
            ),
        )
    else:
        monkeypatch.setattr(lease.logger, "warning", terminate)
        monkeypatch.setattr(lease, "RENEWALS", 600)
    with pytest.raises(SystemExit, match="143"):
        run(in_memory, 2)
    assert MemoryFileSystem.store[f"{in_memory.path}/.lock"].getvalue().count(b"theirs")


def lease_of(expires_in, **facts):
    holder = {"token": "theirs", "host": "node-7", "machine": "another", "pid": 1}
    return json.dumps(holder | {"expires": time.time() + expires_in} | facts).encode()


@pytest.mark.parametrize("their_clock", [-(10**6), 10**6])
def test_a_lease_is_waited_out_whatever_the_clocks_say(their_clock, in_memory, monkeypatch, caplog):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(lease, "_TIMESTAMP_SECONDS", 3600)
    (in_memory / ".lock").write_bytes(lease_of(expires_in=their_clock))
    assert_resumes(in_memory, after=0, until=2)
    assert "was in use a moment ago" in caplog.text
    assert not in_memory.fs.find(in_memory.path, maxdepth=1)


def test_a_lease_that_is_known_to_be_over_is_taken_at_once(in_memory, caplog):
    killed_here = lease_of(30, machine=machine.machine_id(), pid=2**22 + 1)
    for step, text in enumerate([killed_here, lease_of(30), b"", b"[]"]):
        (in_memory / ".lock").write_bytes(text)
        if step == 1:  # By the store's clock, it is an hour old.
            MemoryFileSystem.store[f"{in_memory.path}/.lock"].modified -= timedelta(hours=1)
        assert_resumes(in_memory, after=step, until=step + 1)
    assert "was in use" not in caplog.text


def save_text(store, step, text):
    """Save and prune as a writer with `keep=1` does."""
    folder, files = store.storage / store.begin(step), {}
    for name in ("rank-00000.json", "state.json"):
        with folder.writing(name) as path:
            path.write_text(text)
            files[name] = describe_file(path)
    facts = {"step": step, "world_size": 1, "not_finite": 0, "rolling": False}
    write_manifest(folder, facts, files)
    store.commit(step)
    store.prune(step, 1, ())


def texts_in(url):
    """The text of each checkpoint, found by its URL. Raises if one is damaged."""
    texts = {}
    for step in Store(open_storage(url)).steps():
        Reader(folder := open_storage(f"{url}/step-{step:08d}")).verify()
        with folder.reading("state.json") as path:
            texts[step] = path.read_text()
    return texts


@pytest.mark.parametrize("successor_saves", [False, True])
def test_a_writer_that_stalls_after_any_check_damages_nothing(
    successor_saves, tmp_path, monkeypatch
):
    """The first writer clears a folder, saves step 2, saves it again, and saves step 4."""
    monkeypatch.setattr(lease._Holder, "has_ended", lambda _: True)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3600)
    changes, seen = itertools.count(-1, -1), {}

    def stalling(change):
        def call(*args, **options):
            if next(changes) == 0:
                with (successor := Store(open_storage(url))).held():
                    assert texts_in(url) or not seen["has_saved"]
                    if successor_saves:
                        save_text(successor, seen["step"], "second")
                        assert texts_in(url)[seen["step"]] == "second"
                seen["texts"] = texts_in(url)
            return change(*args, **options)

        return call

    for name in ("pipe_file", "put_file", "rm_file"):
        monkeypatch.setattr(MemoryFileSystem, name, stalling(getattr(MemoryFileSystem, name)))
    for survivors in itertools.count():
        monkeypatch.setattr(MemoryFileSystem, "store", {})
        monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
        url, seen = f"memory://{tmp_path}/run", {"has_saved": False, "step": 2}
        with (
            contextlib.suppress(InUse, FileNotFoundError),
            (first := Store(open_storage(url))).held(),
        ):
            first.begin(2)
            with first.folder(2).writing("state.json") as path:
                path.write_text("left")
            changes = itertools.count(survivors, -1)
            first.clear_unfinished()
            for seen["step"] in (2, 2, 4):
                save_text(first, seen["step"], "first")
                seen["has_saved"] = True
            changes = itertools.count(-1, -1)
        if "texts" not in seen:
            break
        assert texts_in(url) == seen["texts"]
    assert survivors > 30


def mirror_texts(storage, texts=None):
    """Give a mirrored folder just these texts, if any are given. Returns what it has."""
    (mirror := Mirror(storage, ["log", "images", "summary"])).fetch()
    if texts is not None:
        for path in mirror.path.rglob("*"):
            path.unlink() if path.is_file() else None
        for name, text in texts.items():
            (mirror.path / name).parent.mkdir(exist_ok=True)
            (mirror.path / name).write_text(text)
        mirror.store()
    files = [path for path in mirror.path.rglob("*") if path.is_file()]
    return {path.relative_to(mirror.path).as_posix(): path.read_text() for path in files}


def test_no_late_change_of_a_stalled_writer_reaches_its_successors_files(tmp_path, monkeypatch):
    """The first writer extends a finished run, and stalls before any one request."""
    monkeypatch.setattr(lease._Holder, "has_ended", lambda _: True)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3600)
    changes, place = itertools.count(-1, -1), Place(f"memory://{tmp_path}/run")
    theirs = dict.fromkeys(("log", "images/1.png", "summary"), "the successor's")

    def stalling(change):
        def call(*args, **options):
            if next(changes) == 0:
                with (successor := open_storage(place.location)).held():
                    mirror_texts(successor, theirs)
            return change(*args, **options)

        return call

    for name in ("pipe_file", "put_file", "cp_file", "rm_file"):
        monkeypatch.setattr(MemoryFileSystem, name, stalling(getattr(MemoryFileSystem, name)))
    for survivors in itertools.count():
        monkeypatch.setattr(MemoryFileSystem, "store", {})
        monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
        place.fill(dict.fromkeys(theirs, b"old"))
        with contextlib.suppress(InUse), (first := open_storage(place.location)).held():
            changes = itertools.count(survivors, -1)
            for texts in ({"log": "first"}, {"log": "longer", "summary": "first"}):
                mirror_texts(first, texts)
            left, changes = next(changes), itertools.count(-1, -1)
            if left >= 0:
                break
        assert mirror_texts(reader := open_storage(place.location)) == theirs
        assert (place / "log").read_bytes() == b"the successor's"
        assert mirror_texts(reader, {"log": "third"}) == mirror_texts(reader) == {"log": "third"}
    assert survivors > 4 and sorted(place.fs.find(place.path)) == [
        f"{place.path}/{name}" for name in ("log", "summary")
    ]


@pytest.mark.parametrize("store", ["renames", "copies later"])
def test_a_mirror_in_a_store_without_a_copy_at_once(store, in_memory, monkeypatch):
    """SFTP has no copy. Azure's has only begun when `cp_file` returns."""
    copy, size, begun = MemoryFileSystem.cp_file, MemoryFileSystem.size, {}

    def begin_copy(fs, source, target):
        begun[target] = source
        fs.pipe_file(target, b"")

    def size_then_finish(fs, path):
        found = size(fs, path)
        copy(fs, begun.pop(path), path) if path in begun else None
        return found

    if store == "renames":
        monkeypatch.delattr(MemoryFileSystem, "cp_file")
        monkeypatch.setattr(MemoryFileSystem, "mv", lambda fs, a, b: (copy(fs, a, b), fs.rm(a)))
    else:
        monkeypatch.setattr(MemoryFileSystem, "cp_file", begin_copy)
        monkeypatch.setattr(MemoryFileSystem, "size", size_then_finish)
    mirror_texts(open_storage(in_memory.location), {"log": "text"})
    assert in_memory.contents() == {"log": b"text"}


def test_every_rank_stops_writing_and_a_late_heartbeat_changes_nothing(in_memory, monkeypatch):
    monkeypatch.setattr(lease._Holder, "has_ended", lambda _: True)
    first, its_rank_1, second = (Store(open_storage(in_memory.location)) for _ in range(3))
    with first.held():
        claims = []
        for store in (first, its_rank_1):
            store.storage.share_lock(lambda claim: claims.append(claim) or [claims[0], None])
        heartbeat = (in_memory / ".lock").read_bytes()
        with second.held():
            (in_memory / ".lock").write_bytes(heartbeat)
            for store in (first, its_rank_1):
                with pytest.raises(InUse), store.folder(2).writing("state.json") as path:
                    path.touch()
            save_text(second, 2, "second")
    assert texts_in(in_memory.location) == {2: "second"}


def test_a_store_whose_copies_end_later(in_memory, monkeypatch):
    """Azure's copy has only begun when `cp_file` returns, and fails if its source goes."""
    monkeypatch.setattr(MemoryFileSystem, "cp_file", lambda fs, _, copy: fs.pipe_file(copy, b""))
    with (store := Store(open_storage(in_memory.location))).held():
        for text in ("first", "second"):
            save_text(store, 2, text)
    assert texts_in(in_memory.location) == {2: "second"}


def test_a_writer_that_has_lost_its_lease_changes_nothing(folder, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3600)  # No renewal races with the takeover.
    run(folder, 2)
    before, theirs = folder.contents(), lease_of(30)
    take_over = tiny.Steps(3, lambda _: (folder / ".lock").write_bytes(theirs))
    with pytest.raises(ts.CheckpointError, match=r"in use by another process \(1 on 'node-7'\)"):
        run(folder, 8, [take_over], keep=1)
    assert (folder.contents(), (folder / ".lock").read_bytes()) == (before, theirs)


def test_a_store_with_real_folders(tmp_path):
    """As SFTP has: they must be made before a file, and outlast the last one."""

    class Folders(LocalFileSystem):
        protocol = "folders"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("folders://"))

    fsspec.register_implementation("folders", Folders, clobber=True)
    folder = Place(f"folders://{tmp_path}/a/run")
    run(folder, 4)
    assert_resumes(folder, after=4, until=10)
    assert Place(tmp_path / "a/run").steps() == [6, 8, 10]


def test_a_weight_file_at_a_url(bucket):
    file, network = bucket / "weights.safetensors", mlp(seed=1)
    file.write_bytes(save(mlp().state_dict()))
    report = ts.load_weights(network, file.location, storage_options=file.options)
    assert report.path == file.location
    assert_identical(network.state_dict(), mlp().state_dict())
    file.write_bytes(b"cut")
    for place, message in ((file, "safetensors"), (bucket / "none", "holds no truestep")):
        with pytest.raises(ts.InputError, match=f"{place.location}.*{message}"):
            ts.load_weights(network, place.location, storage_options=place.options)
