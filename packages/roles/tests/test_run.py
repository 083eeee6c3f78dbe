"""Real jobs on local_cwd, judged by what their processes saw."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
from torchx.runner import get_runner
from torchx.specs import AppState

from packages.roles.tests.helper import AWKWARD, read_tree, single, write_tree
from torchkeel.roles import OverrideError, apply, gc, package, run, snapshot, wait

PROBE = """
import json, os, pathlib, sys, time
while not os.path.exists(os.environ.get("GATE", "/")):
    time.sleep(0.01)
from pkg import version
pathlib.Path("pkg/output").write_text("result")
seen = dict(args=sys.argv[2:], env=dict(os.environ), cwd=os.getcwd(), version=version.N)
pathlib.Path(sys.argv[1]).write_text(json.dumps(seen))
"""


@pytest.fixture
def code(tmp_path):
    return write_tree(tmp_path / "code", {"probe.py": PROBE, "pkg/version.py": "N = 1"})


@pytest.fixture
def app(tmp_path):
    return single(sys.executable, "probe.py", f"{tmp_path}/seen-${{replica_id}}")


def seen(tmp_path, replica=0):
    return json.loads((tmp_path / f"seen-{replica}").read_text())


def finish(handle):
    assert wait(handle, timeout=120).state == AppState.SUCCEEDED


def test_awkward_values_reach_every_replica_as_text(app, code, tmp_path):
    env = {f"V{n}": value for n, value in enumerate(AWKWARD)}
    layer = {"*": {"num_replicas": 2, "env": lambda: env, "args+": [*AWKWARD, "${replica_id}"]}}
    finish(run(app, layer, package(code)))
    for replica in range(2):
        found = seen(tmp_path, replica)
        assert found["args"] == [*AWKWARD, str(replica)]
        assert {name: found["env"][name] for name in env} == env


def test_a_job_keeps_its_code_through_edits_and_gc_and_writes_outside_the_store(
    app, code, tmp_path
):
    layers = (f"*.env.GATE={tmp_path}/gate", "*.args+=${img_root}/x", package(code))
    handle = run(app, *layers)
    with pytest.raises(OverrideError, match="still RUNNING"):
        wait(handle, timeout=0)
    (code / "pkg/version.py").write_text("N = 2")
    assert len(gc(max_bytes=0, keep=0).removed) == 1
    (tmp_path / "gate").touch()
    finish(handle)
    found = seen(tmp_path)
    assert (found["version"], found["args"]) == (1, [f"{found['cwd']}/x"])
    assert Path(found["cwd"], "pkg/output").exists()
    assert not list(Path(os.environ["TORCHKEEL_ROLES_STORE"]).rglob("output"))
    assert not (code / "pkg/output").exists()


def test_a_job_that_writes_to_a_shipped_file_changes_no_snapshot(code):
    before = snapshot(code)
    wait(run(single("sh", "-c", "echo N=9 > pkg/version.py"), package(code)), timeout=120)
    assert read_tree(before.path) == read_tree(code)


def test_an_ordinary_users_job_gets_links_not_copies(app, code, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    finish(run(app, package(code)))
    assert Path(seen(tmp_path)["cwd"], "probe.py").samefile(snapshot(code).path / "probe.py")


def test_a_plain_torchx_runner_submits_a_packaged_app(code, tmp_path):
    write_tree(code, {"tool": f"#!/bin/sh\necho shipped > {tmp_path}/out"})
    (code / "tool").chmod(0o755)
    app = apply(single("tool"), package(code))
    (code / "tool").unlink()
    with get_runner() as runner:
        assert runner.wait(runner.run(app, "local_cwd"), 0.05).state == AppState.SUCCEEDED
    assert (tmp_path / "out").read_text() == "shipped\n"


@pytest.mark.parametrize("route", ["script", "shell", "PYTHONPATH", "editable"])
def test_an_absolute_path_does_not_lead_back_to_the_live_files(code, tmp_path, monkeypatch, route):
    write_tree(code, {"src/lib.py": f"open({str(tmp_path / 'out')!r}, 'w').write('submitted')"})
    app = {
        "script": single(sys.executable, f"{code}/src/lib.py"),
        "shell": single("sh", "-c", f"true && {sys.executable} '{code}/src/lib.py'"),
    }.get(route, single(sys.executable, "-c", "import lib"))
    if route == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", f"{code}/src")
    elif route == "editable":
        monkeypatch.setattr(sys, "path", [*sys.path, f"{code}/src"])
    applied = apply(app, package(code))
    (code / "src/lib.py").write_text("raise SystemExit(1)")
    finish(run(applied))
    assert (tmp_path / "out").read_text() == "submitted"


def test_the_snapshot_is_made_while_other_values_resolve(app, code):
    packaged = threading.Event()

    def progress(place, state):
        if place.startswith("package") and state == "done":
            packaged.set()

    new = apply(app, {"*.image": lambda: str(packaged.wait(60))}, package(code), progress=progress)
    assert new.roles[0].image == "True"


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        ({"*.image": lambda: 1 / 0}, {}, "ZeroDivisionError"),
        ("*.entrypoint=no-such-program", {}, "entrypoint: expected an executable"),
        ({"*.image": time.sleep}, {"scheduler": "local_cdw"}, "did you mean 'local_cwd'"),
        ({"*.image": time.sleep}, {"cfg": {"log_dir": 3}}, "bad options"),
    ],
)
def test_on_a_failure_nothing_runs_and_no_folder_is_left(
    app, code, tmp_path, layer, options, message
):
    with pytest.raises(OverrideError, match=message):
        run(app, layer, package(code), **options)
    assert not (tmp_path / "seen-0").exists()
    assert not list(Path(os.environ["TORCHKEEL_ROLES_STORE"] + "-jobs").glob("*"))


def test_a_snapshot_that_vanished_since_apply_is_refused(app, code):
    applied = apply(app, package(code))
    gc(max_bytes=0, keep=0)
    with pytest.raises(OverrideError, match="apply again"):
        run(applied)


def test_a_machine_without_slurm_is_told_so(app, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(OverrideError, match=r"no sbatch on PATH.*login node"):
        run(app, scheduler="slurm")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: package(None), "directory: expected a path, found None"),
        (lambda _: package(".", store="a\0b"), "store: expected a path"),
        (lambda _: package("~no-such-user/code"), "no such home folder"),
        (lambda _: gc(store="x" * 5000), "too long; choose another store"),
        (lambda _: gc(max_bytes="10GB"), "max_bytes: expected bytes"),
        (lambda _: gc(keep=-1), "keep: expected seconds"),
        (lambda _: wait("local_cwd://a/b", timeout=float("nan")), "timeout: expected seconds"),
        (lambda app: run(app, cfg="a=b"), "cfg: expected a mapping"),
        (lambda app: run(app, scheduler=None), "no scheduler None"),
        (lambda app: run(app, progress=True), "progress: expected a function"),
    ],
)
def test_a_bad_argument_is_named(app, call, message):
    with pytest.raises(OverrideError, match=message):
        call(app)
