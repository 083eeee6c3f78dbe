"""Watch one attempt, on a thread: publish this node's view, judge if it is our turn, and listen."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from torchkeel.debuginfo._run import views
from torchkeel.debuginfo._run.exchange import VANISHED_AFTER, Exchange, UnwatchedError
from torchkeel.debuginfo._run.judge import Judge, vanished_reason
from torchkeel.debuginfo._run.log import Log, briefly
from torchkeel.debuginfo._run.messages import Bulletin, Decision, History, Notice
from torchkeel.debuginfo._run.policy import IDLE, Policy
from torchkeel.debuginfo._status.findings import name_ranks

_LONGEST_READ, _LONGEST_TURN = 4.0, 45.0
_INTERVAL, _HURRIED, _FEW_NODES = 1.0, 0.3, 16


class Watch:
    def __init__(
        self,
        exchange: Exchange,
        history: History,
        policy: Policy,
        can_shrink: bool,
        log: Log,
        launch: str,
        workers: Callable[[], Sequence[views.Worker]],
    ) -> None:
        self._exchange, self._policy, self._can_shrink = exchange, policy, can_shrink
        self._log, self._launch, self._workers = log, launch, workers
        self._latest = Bulletin(history, [])
        self._judge: Judge | None = None
        self._began = self._last_turn = time.monotonic()
        self._reader: threading.Thread | None = None
        self._wake, self._closing = threading.Event(), False
        self._restart: Notice | None = None
        self.decision: Decision | None = None
        self.last_words: list[str] = []
        self.lost_the_store = False
        self._thread = threading.Thread(target=self._run, name="torchkeel-run", daemon=True)
        self._thread.start()

    @property
    def history(self) -> History:
        return self._latest.history

    @property
    def will_decide(self) -> bool:
        """If not, torch's agent is on its own."""
        is_turning = self._thread.is_alive() and time.monotonic() < self._last_turn + _LONGEST_TURN
        return self.decision is not None or (is_turning and not self.lost_the_store)

    def wake(self) -> None:
        self._wake.set()

    def close(self, restart: Notice | None = None) -> None:
        """Listen one last time: another node may already have acted on a decision.

        If none has, `restart` becomes the decision. Without one, a node that was frozen meanwhile
        would wake up in this attempt, and take the others for vanished.
        """
        self._restart, self._closing = restart, True
        self._wake.set()
        self._thread.join(2)

    def _run(self) -> None:
        nodes = self._exchange.nodes
        size = {"nodes": len(nodes), "world_size": sum(node.size for node in nodes)}
        self._log.timeline.enter("starting")
        self._log.tell(self.history, Notice("start", [], "start", size))
        try:
            while self.decision is None:
                closing = self._closing
                began = self._last_turn = time.monotonic()
                self._wake.clear()
                view = None if closing else self._view()
                if self.lost_the_store:
                    self._look_alone(view)
                else:
                    self._exchange_once(view)
                if closing:
                    return
                ending = view and any(code is not None for *_, code in view["workers"])
                hurried = (ending or self._latest.pause) and len(nodes) <= _FEW_NODES
                self._wake.wait(max(_HURRIED if hurried else _INTERVAL, time.monotonic() - began))
        except UnwatchedError as error:
            self._log.warn(f"stopped watching, since another node has ({error})")
        except Exception as error:
            self._log.warn(f"stopped watching after an error of its own ({error!r})")
            with contextlib.suppress(dist.DistError):
                self._exchange.give_up_watching(repr(error))

    def _view(self) -> dict[str, Any]:
        """Exit codes must reach the other nodes even while the folder hangs, or is gone."""
        workers, patience = self._workers(), self._policy.stalled_after
        found: list[dict[str, Any]] = []

        def read() -> None:
            try:
                found.append(views.node_view([self._log.folder], self._launch, workers, patience))
            except Exception as error:
                self._log.warn(f"cannot read the records of this node ({error})")

        if self._reader is None or not self._reader.is_alive():
            self._reader = briefly(read, _LONGEST_READ)
        return found[0] if found else views.node_view([], self._launch, workers, patience)

    def _exchange_once(self, view: dict[str, Any] | None) -> None:
        exchange = self._exchange
        try:
            if view is not None:
                exchange.publish_view(view)
                if exchange.is_judge():
                    exchange.publish(self._consider(exchange.views()))
            elif self._restart is not None:
                decision = Decision("restart", gently=True)
                exchange.publish(Bulletin(self.history, [self._restart], decision=decision))
            bulletin = exchange.latest()
        except dist.DistError:
            return self._lose_the_store()
        return self._follow(bulletin) if bulletin else None

    def _consider(self, found: list[tuple[Any, float]]) -> Bulletin:
        nodes, policy = self._exchange.nodes, self._policy
        self._judge = self._judge or Judge(nodes, policy, self._latest, self._can_shrink)
        view = views.job_view(nodes, found, policy.stalled_after, VANISHED_AFTER)
        oldest = max((age for view, age in found if not _has_ended(view)), default=0.0)
        return self._judge.consider(view, round(time.monotonic() - self._began, 2), oldest)

    def _follow(self, bulletin: Bulletin) -> None:
        self._latest, timeline = bulletin, self._log.timeline
        timeline.observe(bulletin.stepped, bulletin.pause)
        for notice in bulletin.notices:
            if notice.event in ("restart", "give_up"):
                timeline.end_the_pause("hung")
            self._log.tell(bulletin.history, notice)
        if bulletin.decision is not None:
            timeline.enter("restarting")
            self.last_words, self.decision = bulletin.decision.last_words, bulletin.decision

    def _lose_the_store(self) -> None:
        self.lost_the_store = True
        hosts = [node for node in self._exchange.nodes if node.hosts_store]
        summary = "lost the rendezvous store, so the workers cannot be restarted"
        suspects = []
        for node in hosts:
            summary += f": the node of {name_ranks(node.ranks)} on {node.host} has vanished"
            alike = {"cause": "killed", "file": None, "line": None, "host": node.host}
            suspects += [{"rank": r, **alike, "reason": vanished_reason(node)} for r in node.ranks]
        self.last_words = [f"failed: {summary}"]
        facts = {"verdict": "failed", "summary": summary, "suspects": suspects}
        self._log.tell(self.history, Notice("lost", self.last_words, "failure", facts))

    def _look_alone(self, view: dict[str, Any] | None) -> None:
        """With the store's host gone, ranks that all wait for long will wait for ever."""
        if view is None or self._policy.on_stall == "report":
            return
        own = [self._exchange.nodes[self._exchange.index]]
        report = views.job_view(own, [(view, 0)], self._policy.stalled_after, VANISHED_AFTER).report
        if report.waited and report.quiet >= min(IDLE, self._policy.stall_timeout or IDLE):
            self.decision = Decision("give_up", hung=True)


def _has_ended(view: Any) -> bool:
    return view is not None and all(code is not None for *_, code in view["workers"])
