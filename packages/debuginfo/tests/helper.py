"""Run the command in this process, and make up what other nodes would report."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from typer.testing import CliRunner

from torchkeel.debuginfo._cli import app


def command(*args):
    return CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)


def status(*args):
    """The JSON of `status`, with its exit code; or only the code, if it refused."""
    done = command("status", "--json", *args)
    view = json.loads(done.stdout) if done.exit_code != 2 else {"suspects": [], "processes": []}
    return {"verdict": None, **view, "exit_code": done.exit_code}


def python(script, *args, **env):
    """Run a script that can import this file to its end."""
    return subprocess.run(
        [sys.executable, "-c", script, *args],
        env=os.environ | env,
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=180,
    )


def wait_until(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited a minute for {what}"
        time.sleep(0.01)


def suspects(view):
    return [suspect["rank"] for suspect in view["suspects"]]


def group(count, members="0-2", name="0", backend="gloo", **changes):
    facts = {"name": name, "description": "", "backend": backend, "members": members}
    return {**facts, "count": count, "open": True, "sends": False, **changes}


def wait(kind, operation, group=None, peer=None, size=None):
    return {"kind": kind, "operation": operation, "group": group, "peer": peer, "size": size}


def process(rank, world_size=3, **changes):
    """A live rank, observed at time 1000, that has not changed for a minute."""
    return {
        "id": f"{rank}-{changes.get('started', 0)}",
        "helper": False,
        "rank": rank,
        "world_size": world_size,
        "host": "node",
        "pid": 1,
        "state": "running",
        "alive": changes.get("state", "running") == "running",
        "stopped": False,
        "remote": False,
        "started": 0,
        "heartbeat": 1000,
        "changed": 940,
        "observed": 1000,
        "scopes": {},
        "scope_ages": dict.fromkeys(changes.get("scopes", ()), 1),
        "threads": [],
        "stack": [],
        "groups": [],
        "groups_cut": False,
        **changes,
    }


def write_view(path, processes):
    path.write_text(json.dumps({"format": 1, "processes": processes}))
    return path
