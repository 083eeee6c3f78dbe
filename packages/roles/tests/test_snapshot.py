import errno
import logging
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packages.roles.tests.helper import job, read_tree, write_tree
from torchkeel.roles import OverrideError, apply, gc, package, snapshot
from torchkeel.roles._snapshots import build, index
from torchkeel.roles._snapshots import store as store_module

CODE = {"train.py": "one", "pkg/a.py": "two", "pkg/same.py": "two", "pkg/__init__.py": ""}


@pytest.fixture
def code(tmp_path):
    return write_tree(tmp_path / "code", CODE)


@pytest.fixture
def store():
    return Path(os.environ["TORCHKEEL_ROLES_STORE"])


def overwrite(path, text):
    """An edit that keeps the size, the mode and the mtime."""
    before = path.stat()
    path.chmod(0o644)
    path.write_text(text)
    path.chmod(before.st_mode)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_snapshot_is_addressed_by_content_and_outlives_edits(code, tmp_path):
    first = snapshot(code)
    assert snapshot(shutil.copytree(code, tmp_path / "twin")) == first
    overwrite(code / "train.py", "new")
    second = snapshot(code)
    assert (read_tree(first.path), read_tree(second.path)) == (CODE, CODE | {"train.py": "new"})
    assert first.digest != second.digest
    assert (first.path / "pkg/a.py").samefile(second.path / "pkg/a.py")
    assert (code / "pkg/a.py").stat().st_nlink == 1


def test_the_digest_is_that_of_the_stored_format(code):
    for name in CODE:
        (code / name).chmod(0o644)
    assert (
        snapshot(code).digest == "94e5fbe14492018ab50149c44716beccfc23b3a8d4747f41ec55f475ad60672e"
    )


def test_modes_are_kept_but_nothing_is_writable(code):
    before = snapshot(code)
    (code / "train.py").chmod(0o755)
    (code / "pkg/a.py").chmod(0o600)
    after = snapshot(code)
    modes = [(after.path / name).stat().st_mode & 0o777 for name in ("train.py", "pkg/a.py")]
    assert modes == [0o555, 0o400]
    assert not (before.path / "train.py").stat().st_mode & 0o333


def test_only_what_changed_is_read(code, monkeypatch):
    monkeypatch.setattr(build, "_has_settled", lambda *_: True)
    snapshot(code)
    opened, real = [], os.open

    def spy(path, *args, **options):
        opened.append(Path(path))
        return real(path, *args, **options)

    monkeypatch.setattr(os, "open", spy)
    snapshot(code)
    (code / "train.py").write_text("edited")
    snapshot(code)
    assert {path.name for path in opened if path.suffix == ".py"} == {"train.py"}


def test_a_file_as_new_as_the_scan_is_not_trusted(code, monkeypatch):
    # A clock so coarse that an edit leaves the whole stat as it was.
    monkeypatch.setattr(build, "signature", lambda info: str(info.st_ino))
    monkeypatch.setattr(time, "time_ns", lambda: (code / "train.py").stat().st_ctime_ns)
    snapshot(code)
    overwrite(code / "train.py", "new")
    assert read_tree(snapshot(code).path)["train.py"] == "new"


STEP = st.tuples(st.sampled_from(["a", "b", "d/a", "d/e/a"]), st.sampled_from(["1", "2", "", None]))


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.tuples(STEP, st.booleans()), max_size=6))
def test_every_snapshot_equals_its_directory_at_the_time(steps):
    with tempfile.TemporaryDirectory() as folder:
        code, taken = write_tree(Path(folder, "code"), {"x": "1"}), []
        for (name, content), collect in steps:
            write_tree(code, {name: content or ""})
            if content is None:
                (code / name).unlink()
            if collect:
                gc(store=Path(folder, "store"), max_bytes=0, keep=0)
                taken.clear()
            taken.append((snapshot(code, store=Path(folder, "store")), read_tree(code)))
        assert all(read_tree(each.path) == files for each, files in taken)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: overwrite(path / "pkg/a.py", "bad"),
        lambda path: (path / "train.py").unlink(),
        lambda path: (path / "pkg/output.pt").write_text("weights"),
        lambda path: (path / "train.py").chmod(0o777),
        lambda path: shutil.rmtree(path),
    ],
)
@pytest.mark.parametrize("edit", [{}, {"new.py": "3"}])
def test_a_write_to_a_snapshot_is_found_before_reuse(code, damage, edit):
    first = snapshot(code)
    damage(first.path)
    assert read_tree(snapshot(write_tree(code, edit)).path) == CODE | edit
    (code / "new.py").unlink(missing_ok=True)
    assert read_tree(snapshot(code).path) == CODE
    assert not (first.path / "train.py").stat().st_mode & 0o333


def test_links_lead_into_the_snapshot_or_to_their_place_outside(code, tmp_path, caplog):
    outside = write_tree(tmp_path / "outside", {"secret": "x"})
    links = {"rel": "pkg/a.py", "abs": code / "pkg", "pkg/up": "..", "out": outside}
    for name, target in (links | {"x": "y", "y": "x", "via": "out/secret"}).items():
        (code / name).symlink_to(target)
    os.mkfifo(code / "pipe")
    path = snapshot(code).path
    assert {p.name for p in path.iterdir()} == {"train.py", "pkg", "rel", "abs", "out", "via"}
    assert [(path / name).resolve() for name in ("rel", "abs", "pkg/up")] == [
        path / "pkg/a.py",
        path / "pkg",
        path,
    ]
    assert [(path / name).readlink() for name in ("out", "via")] == [outside, outside / "secret"]
    assert "x: is a loop" in caplog.text
    (code / ".gitignore").write_text("out")
    assert (snapshot(code).path / "out").readlink() == outside
    (code / ".torchxignore").write_text("/out")
    assert not (snapshot(code).path / "out").is_symlink()


@pytest.mark.parametrize("ignored", ["", "lib"])
@pytest.mark.parametrize("file", ["a.py", "pkg/__init__.py", "pyproject.toml"])
def test_a_link_to_code_outside_is_refused_unless_it_is_asked_for(code, tmp_path, file, ignored):
    outside = write_tree(tmp_path / "outside", {file: ""})
    (write_tree(code, {".gitignore": ignored}) / "lib").symlink_to(outside)
    with pytest.raises(OverrideError, match=r"links to code outside.*--link lib"):
        snapshot(code)
    assert (snapshot(code, link=["lib"]).path / "lib").readlink() == outside
    assert not (snapshot(write_tree(code, {".torchxignore": "/lib"})).path / "lib").exists()


def test_a_folder_can_be_linked_instead_of_copied(code, store):
    write_tree(code, {"data/a": "big", "pkg/cache/b": "big", ".gitignore": "data/"})
    path = snapshot(code, link=["data/", code / "pkg/cache"]).path
    assert [(path / name).readlink() for name in ("data", "pkg/cache")] == [
        code / "data",
        code / "pkg/cache",
    ]
    assert "big" not in read_tree(store / "objects").values()
    for link, message in (("../x", "a path inside"), ("dta", "found no .*dta")):
        with pytest.raises(OverrideError, match=message):
            snapshot(code, link=link)


def test_a_store_of_the_first_release_opens_whole_and_becomes_private(tmp_path):
    with tarfile.open(Path(__file__).parent / "data/store-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="fully_trusted")
    store = tmp_path / "store"
    (tree,) = (store / "trees").iterdir()
    inode = (tree / "train.py").stat().st_ino
    assert gc(store=store).kept == (tree.name,)
    code = write_tree(tmp_path / "code", {"train.py": "one", "pkg/a.py": "two"})
    (code / "train.py").chmod(0o755)
    (code / "pkg/a.py").chmod(0o644)
    (code / "link").symlink_to("pkg/a.py")
    assert snapshot(code, store=store).path == tree
    assert (read_tree(tree), (tree / "train.py").stat().st_ino) == (read_tree(code), inode)
    assert {path.stat().st_mode & 0o077 for path in store.iterdir() if path.is_dir()} == {0}


def test_a_snapshot_is_made_where_no_thread_can_start(code, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    files = CODE | {f"many/{n}": str(n) for n in range(130)}
    write_tree(code, files)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    apply(job(), package(code))
    assert read_tree(snapshot(code).path) == files


def test_odd_names_are_shipped(code):
    names = {"new\nline": "1", os.fsdecode(b"\xff"): "2", "sp ace/-x": "3"}
    write_tree(code, names)
    assert read_tree(snapshot(code).path) == read_tree(snapshot(code).path) == CODE | names


def test_a_large_file_is_named_before_it_is_copied(code, store, monkeypatch):
    monkeypatch.setattr(build, "LARGE_FILE", 1000)
    (code / "weights.bin").write_bytes(bytes(1000))
    seen, handler = [], logging.Handler()
    handler.emit = lambda record: seen.append((record.getMessage(), read_tree(store / "objects")))
    monkeypatch.setattr(logging.getLogger("torchkeel.roles"), "handlers", [handler])
    snapshot(code)
    ((message, stored),) = seen
    assert "weights.bin: shipping a large file" in message
    assert stored == {}


def test_a_store_inside_the_directory_is_not_shipped(code):
    assert snapshot(code, store=code / "store") == snapshot(code, store=code / "store")
    assert read_tree(snapshot(code, store=code / "store").path) == CODE


def test_bad_places_are_refused_and_left_alone(code, tmp_path, store):
    with pytest.raises(OverrideError, match=r"package .*missing: expected a directory"):
        apply(job(), package(tmp_path / "missing"))
    mine = write_tree(tmp_path / "mine", {"work/notes": "keep"})
    for call in (lambda: snapshot(code, store=mine), lambda: gc(store=mine, max_bytes=0, keep=0)):
        with pytest.raises(OverrideError, match="expected a snapshot store"):
            call()
    assert read_tree(mine) == {"work/notes": "keep"}
    write_tree(store, {".torchkeel-store": "2"})
    with pytest.raises(OverrideError, match="format 1, found '2'"):
        snapshot(code)


def test_a_damaged_index_is_only_a_cache(code, store):
    first = snapshot(code)
    (path,) = (store / "index").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert snapshot(code) == first


def test_a_file_system_without_hard_links_gets_copies(code, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    snapshot(code)
    assert read_tree(snapshot(write_tree(code, {"b": "1"})).path) == CODE | {"b": "1"}


def test_a_file_that_never_rests_is_refused(code, monkeypatch):
    real = os.read

    def read(descriptor, size):
        with (code / "train.py").open("a") as file:
            file.write("more")
        return real(descriptor, size)

    monkeypatch.setattr(os, "read", read)
    with pytest.raises(OverrideError, match=r"train\.py: keeps changing"):
        snapshot(code)


def test_concurrent_snapshots_and_gc_agree(tmp_path):
    folders = [write_tree(tmp_path / str(n), CODE | {"n": str(n % 3)}) for n in range(6)]

    def take(folder):
        gc(max_bytes=0)
        return read_tree(snapshot(folder).path) == read_tree(folder)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(take, folders * 2))


def test_a_held_lock_is_not_waited_for_without_end(code, store, monkeypatch):
    snapshot(code)
    monkeypatch.setattr(store_module, "LOCK_TIMEOUT", 0.1)
    with filelock.FileLock(store / ".torchkeel-lock"), pytest.raises(OverrideError, match="lock"):
        snapshot(code)


def assert_sound(store):
    for path in (store / "objects").glob("*"):
        assert index.name_by_content(str(path)) == path.name
    assert all(read_tree(tree) == CODE for tree in (store / "trees").glob("*"))


# Kills a fork at each of its system calls in turn, and tries a fresh store each time.
KILLER = """
import itertools, os, signal, sys
from torchkeel.roles import snapshot

for step in itertools.count(0, int(sys.argv[3])):
    if (child := os.fork()) == 0:
        calls = itertools.count()
        def die(event, args):
            if event.startswith(("open", "os.")) and event != "os.kill" and next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        snapshot(sys.argv[1], store=f"{sys.argv[2]}/{step}")
        os._exit(0)
    if os.waitpid(child, 0)[1] != signal.SIGKILL:
        break
"""


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.soak)])
def test_a_kill_at_any_step_leaves_a_sound_store(code, tmp_path, stride):
    argv = [sys.executable, "-c", KILLER, code, tmp_path / "s", str(stride)]
    subprocess.run(argv, check=True, timeout=200)
    stores = list((tmp_path / "s").iterdir())
    assert len(stores) > 30 / stride
    for store in stores:
        assert_sound(store)
        assert read_tree(snapshot(code, store=store).path) == CODE


@pytest.mark.parametrize("call", ["write", "link", "rename", "mkdir"])
def test_a_full_disk_is_named_and_leaves_a_sound_store(code, store, monkeypatch, call):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, full)
        with pytest.raises(OverrideError, match=r"no space left.*gc"):
            snapshot(code)
    assert_sound(store)
    assert read_tree(snapshot(code).path) == CODE


def test_gc_removes_the_least_recently_used_and_spares_the_recent(code, store):
    taken = [snapshot(write_tree(code, {"big": str(n) * 1000})) for n in range(4)]
    for days, each in zip((30, 40, 20), taken, strict=False):
        os.utime(store / "used" / each.digest, (0, time.time() - days * 86400))
    planned = gc(max_bytes=2500, dryrun=True)
    assert all(each.path.exists() for each in taken)
    done = gc(max_bytes=2500)
    assert done == planned
    assert done.removed == (taken[1].digest, taken[0].digest)
    assert (done.freed_bytes, done.size_bytes) == (2000, 2006)
    assert sum(path.stat().st_size for path in (store / "objects").iterdir()) == 2006
    assert gc(max_bytes=0).kept == (taken[3].digest,)
    assert read_tree(taken[3].path) == read_tree(code)


def test_gc_works_on_a_full_disk(code, monkeypatch):
    taken = snapshot(code)

    def full(path, *_, **__):
        number = errno.EEXIST if os.path.lexists(path) else errno.ENOSPC
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "mkdir", full)
    assert gc(max_bytes=0, keep=0).removed == (taken.digest,)


def test_what_a_power_loss_emptied_is_found_after_the_boot(code, store, monkeypatch):
    damaged = snapshot(code).path / "train.py"
    overwrite(damaged, "\0\0\0")
    # A loss of data leaves ctime alone; here the index is made newer than the damage instead.
    opened, source = store_module.Store(store), code.resolve()
    saved = index.Index.load(opened, source)
    saved.sealed = damaged.stat().st_ctime_ns + 1
    saved.save(opened, source)
    assert read_tree(snapshot(code).path) != CODE
    monkeypatch.setattr(index, "boot_id", lambda: "the next boot")
    assert read_tree(snapshot(code).path) == CODE


def test_a_file_that_is_deleted_or_keeps_changing_during_the_copy_is_never_half_shipped(
    tmp_path, monkeypatch
):
    code, read = write_tree(tmp_path / "code", {"a.py": "1", "tmp/swap": "2"}), os.read
    copy = build.copy_and_hash

    def copy_after_a_deletion(*args):
        (code / "tmp/swap").unlink(missing_ok=True)
        return copy(*args)

    def read_during_a_write(descriptor, size):
        with (code / "log").open("a") as file:
            file.write("x")
        return read(descriptor, size)

    monkeypatch.setattr(build, "copy_and_hash", copy_after_a_deletion)
    assert [path.name for path in snapshot(code).path.iterdir()] == ["a.py"]
    (code / "log").write_text("x")
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read_during_a_write)
        with pytest.raises(OverrideError, match="log: keeps changing"):
            snapshot(code, store=tmp_path / "other")
