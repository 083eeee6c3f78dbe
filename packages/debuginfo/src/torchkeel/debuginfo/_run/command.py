"""The `torchkeel-run` command: torchrun's own parser and launch, with three more options."""

import argparse
import contextlib
import math
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

from torchkeel.debuginfo import _startup
from torchkeel.debuginfo._run.log import Log, say

_DESCRIPTION = (
    "A torchrun that notices a hang, says which rank and line cause it, and restarts the workers. "
    "It takes every option of torchrun."
)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected seconds, more than 0, found {text!r}")


def _on_stall(text: str) -> str:
    """Not by `choices`, which argparse does not hold a variable's value to."""
    if text not in ("restart", "exit", "report"):
        raise argparse.ArgumentTypeError(f"expected restart, exit or report, found {text!r}")
    return text


def _parse() -> argparse.Namespace:
    from torch.distributed import run
    from torch.distributed.argparse_util import env

    parser: Any = run.get_args_parser()
    parser.prog, parser.description = "torchkeel-run", _DESCRIPTION
    ours = parser.add_argument_group("watching")
    ours.add_argument(
        "--records",
        action=env,
        metavar="DIR",
        help="The folder for the records and events.jsonl. By default, a new temporary one.",
    )
    ours.add_argument(
        "--on-stall",
        "--on_stall",
        action=env,
        type=_on_stall,
        default="restart",
        metavar="restart|exit|report",
        help="restart (the default) stops stalled workers while a restart is left, and ends "
        "the job only on a certain deadlock. exit also ends it on a suspicion. report never stops "
        "anything.",
    )
    ours.add_argument(
        "--stall-timeout",
        "--stall_timeout",
        action=env,
        type=_seconds,
        metavar="SECONDS",
        help="How long a suspect may hold the job up, from the first step on. By default it is "
        "learned from the job's own pauses, and at least 60.",
    )
    # argparse matches prefixes in the script's arguments too, so ours must not add to them.
    stock, added = parser._get_option_tuples, ours._group_actions
    parser._get_option_tuples = lambda text: [t for t in stock(text) if t[0] not in added]
    arguments: argparse.Namespace = parser.parse_args()
    return arguments


def _folder(asked: str | None) -> Path | None:
    """None if there is nowhere to write. That is no reason to refuse a job."""
    asked = asked or os.environ.get(_startup.DIRECTORY_VARIABLE)
    problem = ""
    try:
        if asked:
            folder = Path(asked).expanduser().absolute()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder, prefix=".").close()
            return folder
    except OSError as error:
        problem = f"warning: cannot write to {asked} ({error.strerror}), so "
    try:
        folder = Path(tempfile.mkdtemp(prefix="torchkeel-run-"))
    except OSError as error:
        say([f"warning: the job runs unwatched, with no folder for records ({error})"])
        return None
    say([f"{problem}the records are in {folder}"])
    return folder


def _launch(arguments: argparse.Namespace, folder: Path) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record

    from torchkeel.debuginfo._run import elastic
    from torchkeel.debuginfo._run.agent import Agent, EvictedError, GaveUpError
    from torchkeel.debuginfo._run.policy import Policy

    policy = Policy(arguments.on_stall, arguments.stall_timeout, arguments.max_restarts)
    agents: list[Agent] = []

    def make(*args: Any, **options: Any) -> Agent:
        agents.append(Agent(policy, Log(folder), *args, **options))
        return agents[0]

    def launch() -> None:
        try:
            with elastic.agent_made_by(make):
                run.run(arguments)
        except EvictedError as eviction:
            agents.pop().end(eviction)
            say(["this node has left the job"])

    try:
        record(launch)()  # As torchrun does, it leaves the error where a scheduler looks for it.
    except Exception as error:
        last_words = agents[0].end(error) if agents else []
        if isinstance(error, SignalException):
            last_words = [f"the job was stopped by {error.sigval.name}"]
        elif not last_words and not isinstance(error, GaveUpError):
            if not isinstance(error, ChildFailedError):
                raise
            last_words = str(error).splitlines()
        say(last_words)
        return 1
    for agent in agents:
        agent.end(None)
    return 0


def main() -> NoReturn:
    if sys.argv[1:] == ["--version"]:
        from importlib.metadata import version

        print("torchkeel-run", version("torchkeel-debuginfo"))
        sys.exit(0)
    arguments = _parse()
    folder = _folder(arguments.records)
    if folder is None:
        from torch.distributed import run

        sys.exit(run.run(arguments))
    code = _launch(arguments, folder)
    if any(thread.name == "torchkeel-run" for thread in threading.enumerate()):
        # It is stuck on a store or a disk, and would abort the process if it woke during the exit.
        os._exit(code)
    sys.exit(code)
