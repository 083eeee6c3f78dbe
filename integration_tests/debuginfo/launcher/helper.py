import contextlib
import json
import socket
import sys
from pathlib import Path

from integration_tests.harness import start_command

SCRIPT = Path(__file__).with_name("script.py")
COMMAND = [sys.executable, "-m", "torchkeel.debuginfo._run"]
ALONE = [
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--rdzv-conf=is_host=1",
    "--local-addr=127.0.0.1",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(folder, *options, script=(), records="records", env=None, prefix=()):
    arguments = [f"folder={folder}", *script]
    argv = [*prefix, *COMMAND, f"--records={folder / records}", *options, SCRIPT, *arguments]
    return start_command(argv, env=env)


def run(folder, *options, **more):
    with start(folder, *options, **more) as command:
        return command.wait(280, check=False)


def events(records):
    with contextlib.suppress(FileNotFoundError):
        lines = (records / "events.jsonl").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]
    return []


def kinds(records):
    return [event["event"] for event in events(records)]


def named(records, kind):
    found = [event for event in events(records) if event["event"] == kind]
    return [[(s["rank"], s["cause"]) for s in event["suspects"]] for event in found]


def results(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("done-*"))]


def line_of(text):
    return next(n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line)
