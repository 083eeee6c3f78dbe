"""One watch, from its hooks to its verdict."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from torchkeel.contract._errors import listed
from torchkeel.contract._options import Options, Verdict
from torchkeel.contract._upstream import hooks
from torchkeel.contract._watch.exchange import Exchange, Peers
from torchkeel.contract._watch.judge import judge
from torchkeel.contract._watch.record import Record
from torchkeel.contract._watch.recorder import Recorder
from torchkeel.contract._watch.summary import summarize

# How long a rank that wants to go on waits for the records of the others, in seconds.
PATIENCE = 45.0
# After the last step, which all ranks take at about the same time. Also at exit, where it is not
# known whether the script has failed.
SHORT_PATIENCE = 15.0
# After a failure, of which the launcher should hear at once.
PATIENCE_AFTER_FAILURE = 2.0

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    """`publish` gets the verdict on rank 0, or in a process that has no peers."""

    def __init__(
        self,
        options: Options,
        given: tuple[Sequence[nn.Module], Sequence[Any]],
        find_peers: Callable[[], Peers | None],
        publish: Callable[[Verdict], None],
        after_last_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.peers: Peers | None = None
        """Kept only while the job may have a finding, since a store that is held stays open."""
        self.exchange: Exchange | None = None
        self.own: Verdict | None = None
        """What this rank could tell by itself."""
        self.is_helper = False
        """This process was forked from a rank, as a loader's worker is."""
        self._options, self._from_start = options, not given[0]
        self._find_peers, self._publish = find_peers, publish
        self._after_last_step = after_last_step
        self._most_patience = PATIENCE
        self._lock = threading.RLock()
        self._recorder: Recorder | None = Recorder(
            options.steps, given, self._last_step, self._forget, self._group_ending
        )
        self._forget()
        _sessions.add(self)
        hooks.add(self._recorder)

    @property
    def is_watching(self) -> bool:
        return self._recorder is not None

    @property
    def verdict(self) -> Verdict | None:
        """The job's, if it is known here."""
        return self.exchange.verdict if self.exchange else self.own

    def close(self, patience: float | None) -> None:
        """Take the hooks out and send the record. With `patience`, wait for the verdict."""
        with self._lock:
            if recorder := self._detach():
                record = self._summarize(recorder)
                self.own = judge({0: record}, (), self._options.ignore)
                if not self._send(record, self._publish):
                    self._publish(self.own)
        if self.exchange and patience is not None:
            self.exchange.wait(min(patience, self._most_patience))

    def _detach(self) -> Recorder | None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            hooks.remove(recorder)
            recorder.evidence.carry_over.close()
        return recorder

    def _summarize(self, recorder: Recorder) -> Record:
        try:
            return summarize(recorder.evidence, from_start=self._from_start)
        except Exception as error:  # A fault of the watch must not end the job.
            record = Record()
            record.local.steps = recorder.evidence.steps.count
            record.local.notes.find("nothing-checked", "")
            record.local.notes.skip(f"everything: the watch failed ({listed([repr(error)])})")
            return record

    def _send(self, record: Record, publish: Callable[[Verdict], None]) -> bool:
        self.peers = peers = self._find_peers()
        if peers:
            self.exchange = Exchange(peers, record, self._options.ignore, publish, self._settled)
        return peers is not None

    def _settled(self, verdict: Verdict) -> None:
        if self.peers and not (self.peers.on_launcher or verdict.report.findings):
            self.peers = None

    def _last_step(self) -> None:
        self._most_patience = SHORT_PATIENCE
        self.close(None)
        self._after_last_step()

    def _forget(self) -> None:
        with contextlib.suppress(RuntimeError):  # A lost store is reported with the verdict.
            if (peers := self._find_peers()) and peers.since:
                peers.forget()

    def _group_ending(self) -> None:
        patience = PATIENCE_AFTER_FAILURE if sys.exc_info()[0] else PATIENCE
        peers, recorder = self._find_peers(), self._recorder
        if peers is None:
            return
        if recorder is None or recorder.evidence.steps.count:
            self.close(None if peers.on_launcher else patience)
        elif not peers.on_launcher:
            # The others may be waiting for this rank. If none has stepped, a new group may follow.
            self._send(Record(), lambda verdict: self._publish(verdict) if verdict.steps else None)
            if self.exchange:
                self.exchange.wait(patience)
            if self.verdict and self.verdict.steps:
                self._detach()
            else:
                self.exchange = self.peers = None

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        recorder = self._recorder
        if dist.is_initialized() or recorder is None or recorder.evidence.steps.current:
            self.is_helper, self.exchange = True, None
            if recorder:
                self._recorder = None
                hooks.remove(recorder)


def _after_fork() -> None:
    for session in list(_sessions):
        session.after_fork()


os.register_at_fork(after_in_child=_after_fork)
