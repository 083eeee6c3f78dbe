"""One process of a watched job: the root, which is the command, or one that the script started.

The watch begins once the script has imported torch, since scripts set variables before they do.
Only the root changes its exit code. The others leave their verdicts for it in a folder, because
`mp.spawn` and Lightning take a child's failure for a crash.
"""

import atexit
import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from torchkeel.contract._imports import after_import
from torchkeel.contract._options import NOTHING, Options, Verdict, note_no_steps, say
from torchkeel.contract._report import Notes, Report
from torchkeel.contract._run import script

if TYPE_CHECKING:
    from torchkeel.contract._watch.exchange import Peers
    from torchkeel.contract._watch.session import Session

_VARIABLE = "TORCHKEEL_CONTRACT_JOB"


@dataclass(frozen=True, slots=True)
class Job:
    options: Options
    stop: bool
    root: int
    started: float
    folder: str


class Process:
    def __init__(self, job: Job) -> None:
        self._job, self._folder = job, Path(job.folder)
        self._session: Session | None = None
        self._published: Verdict | None = None
        self._exit_now = os._exit
        self._ending = threading.RLock()
        self._code: int | None = None
        self._cancel: Callable[[], None] = lambda: None

    @property
    def _is_root(self) -> bool:
        return os.getpid() == self._job.root

    @property
    def _is_first(self) -> bool:
        return self._is_root and os.environ.get("RANK", "0") == "0"

    @property
    def _children_trained(self) -> bool:
        return any(self._folder.glob("*"))

    def start(self) -> None:
        # A forked rank leaves through `os._exit`, and so do scripts that would hang at exit.
        os._exit = self._exit
        self._cancel = after_import("torch", self._watch)

    def cancel(self) -> None:
        self._cancel()
        atexit.unregister(self.end)
        os._exit = self._exit_now

    def _watch(self) -> None:
        from torchkeel.contract._watch.session import Session

        options = self._job.options
        self._session = Session(options, ((), ()), self._peers, self._publish, self._after_check)

    def _peers(self) -> "Peers | None":
        from torchkeel.contract._watch.exchange import group_peers, launcher_peers

        peers = launcher_peers("run", self._job.started) if self._is_root else None
        return peers or group_peers("run", self._job.started)

    def _publish(self, verdict: Verdict) -> None:
        if not verdict.steps and verdict.report.unchecked == (NOTHING,):
            if not self._is_first or self._children_trained:
                return
        elif self._is_root and not self._is_first and self._session and not self._session.exchange:
            if verdict.report.findings:  # A rank with no way to reach rank 0.
                verdict.show()
            return
        verdict.show()
        verdict.write(self._job.options.json)
        self._published = verdict
        if not self._is_root:
            verdict.write(self._note(f"{os.getpid()}.json"))

    def _note(self, name: str) -> Path:
        self._folder.mkdir(0o700, exist_ok=True)
        return self._folder / name

    def _after_check(self) -> None:
        if self._job.stop and self._session and self._session.own and self._session.own.steps:
            self._stop()

    def _stop(self) -> NoReturn:
        """At once. Unwinding would let the script save a barely trained model over a good one."""
        import multiprocessing

        from torchkeel.contract._run import ending

        code = 0
        try:
            code = self.end(0, stopping=True)
            for child in multiprocessing.active_children():
                if child.daemon:
                    child.terminate()
            _flush()
            if not self._is_root:  # Or the script would go on there, as if it had trained.
                self._note("stop").touch()
                ending.wait_for_exit(self._job.root, 60)
        finally:
            self._exit_now(code)

    def stop_with_the_children(self) -> None:
        while not (self._folder / "stop").exists():
            time.sleep(0.1)
        self._stop()

    def _exit(self, status: int) -> NoReturn:
        try:
            if status == 0:
                status = self.end(0)
        finally:
            self._exit_now(status)

    def end(self, code: int = 0, *, stopping: bool = False) -> int:
        """Close the watch, and return the process's exit code in place of the script's."""
        if self._session and self._session.is_helper:
            return code
        with self._ending:
            if self._code is None:
                self._code = self._end(code, stopping)
            return self._code

    def _end(self, code: int, stopping: bool) -> int:
        finding = self._close(code, stopping)
        if not self._is_root:
            return code
        shutil.rmtree(self._folder, ignore_errors=True)
        if code or not finding:
            return code
        if _would_run_again():
            say("exiting with 0 despite the findings, or the launcher would run the job again")
            return 0
        say("the script has ended normally; exiting with 1 because of the findings")
        return 1

    def _close(self, code: int, stopping: bool) -> bool:
        """Returns whether this process is to exit with the job's finding."""
        if (session := self._session) is None:
            ignore = self._job.options.ignore
            self._publish(nothing := Verdict(note_no_steps(Notes()).report(ignore), 0))
            return self._is_root and (self._merge_children() or self._fails(nothing, None))
        from torchkeel.contract._run import ending
        from torchkeel.contract._watch import session as limits

        patience = limits.PATIENCE if self._is_root else limits.SHORT_PATIENCE
        session.close(limits.PATIENCE_AFTER_FAILURE if code else patience)
        verdict, peers = session.verdict, session.peers
        finding = verdict is not None and self._fails(verdict, peers)
        processes = session.exchange.processes if session.exchange else {}
        if not self._is_root:
            if (known := verdict or session.own) and known.steps:
                self._note(f"{os.getpid()}.stepped").touch()
            if peers and not ending.is_sibling(processes.get(0), self._job.root):
                ending.note_end(peers, finding)
            return False
        in_children = self._merge_children()
        if peers is None:
            return finding or in_children
        if code or _would_run_again():  # Nothing to wait for.
            ending.note_end(peers, False)
            return (finding and peers.rank == 0) or in_children
        _flush()
        carries = ending.carries_finding(peers, finding or in_children, processes, stopping)
        return carries or (in_children and not peers.on_launcher)

    def _fails(self, verdict: Verdict, peers: "Peers | None") -> bool:
        if not verdict.report.findings:
            return False
        if verdict.steps:
            return True
        # A rank that cannot wait for rank 0 must not fail, or the launcher would kill its save.
        return not self._children_trained and (self._is_first or peers is not None)

    def _merge_children(self) -> bool:
        """A script may run several jobs. The JSON file then has the findings of all."""
        files = sorted(self._folder.glob("*.json"))
        theirs = [Verdict.from_json(file.read_text()) for file in files]
        verdicts = [*theirs, *([self._published] if self._published else [])]
        if len(verdicts) > 1:
            findings = dict.fromkeys(f for each in verdicts for f in each.report.findings)
            unchecked = dict.fromkeys(u for each in verdicts for u in each.report.unchecked)
            merged = Report(tuple(findings), tuple(unchecked))
            Verdict(merged, max(each.steps for each in verdicts)).write(self._job.options.json)
        return any(verdict.report.findings for verdict in theirs)


def _would_run_again() -> bool:
    """Whether torchrun would answer an exit code of 1 with a restart."""
    most = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    return most > int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


_inherited: list[Process] = []


def start_in_child() -> None:
    if not _inherited and (text := os.environ.get(_VARIABLE)):
        fields = json.loads(text)
        process = Process(Job(**{**fields, "options": Options(**fields["options"])}))
        _inherited.append(process)
        atexit.register(process.end)
        process.start()


def run(options: Options, stop: bool, target: str, args: Sequence[str], is_module: bool) -> int:
    """Run the script under a watch. Returns the exit code."""
    for process in _inherited:  # A watched script has started this command.
        process.cancel()
    folder = Path(tempfile.gettempdir(), f"torchkeel-contract-{os.urandom(8).hex()}")
    job = Job(options, stop, os.getpid(), time.time(), str(folder))
    os.environ[_VARIABLE] = json.dumps(asdict(job))
    paths = (str(Path(__file__).with_name("_site")), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    process = Process(job)
    process.start()
    if stop:
        threading.Thread(target=process.stop_with_the_children, daemon=True).start()
    return process.end(script.execute(target, args, is_module))
