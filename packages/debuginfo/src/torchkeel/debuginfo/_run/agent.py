"""torch's agent, with a watch on each attempt.

torch's own loop still starts, polls and restarts the workers. This class holds back what the poll
found until the judge has spoken, so that all nodes end an attempt together and say why first. If
the watch fails, each method falls back to torch's.
"""

import contextlib
import dataclasses
import os
import signal
import socket
import time
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException

from torchkeel.debuginfo._run import elastic, workers
from torchkeel.debuginfo._run.exchange import Exchange
from torchkeel.debuginfo._run.log import Log, briefly, say
from torchkeel.debuginfo._run.messages import Decision, History, Node, Notice
from torchkeel.debuginfo._run.policy import Policy
from torchkeel.debuginfo._run.views import Worker
from torchkeel.debuginfo._run.watch import Watch

_LONGEST_DECISION = 30.0
"""After a worker has failed. It allows for a judge that has vanished too."""
_MOST_ROUNDS = 5


class GaveUpError(Exception):
    """The job has failed, though no worker of this node did."""


class EvictedError(Exception):
    """The job goes on without this node."""


class Agent(LocalElasticAgent):
    def __init__(self, policy: Policy, log: Log, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._policy, self._log = policy, log
        self._name = os.urandom(4).hex()
        self._history = History(job=self._name)
        self._reaper = workers.Reaper(self._name)
        self._exchange: Exchange | None = None
        self._watch: Watch | None = None
        self._started = False
        self._held_back: RunResult | None = None
        self._exit_codes: dict[int, int | None] = {}
        self._failed_at: float | None = None

    @property
    def _decision(self) -> Decision | None:
        return self._watch.decision if self._watch else None

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        handler = worker_group.spec.rdzv_handler
        if self._decision and self._decision.evicted == self._name:
            self._leave(handler)
        if self._started:
            self._history = dataclasses.replace(self._history, attempt=self._history.attempt + 1)
        self._watch = self._exchange = self._held_back = self._failed_at = None
        self._join_a_round(worker_group)
        try:
            self._meet(worker_group)
        except SignalException:
            raise
        except Exception as error:
            self._exchange = None
            self._log.warn(f"cannot watch, for want of word from the other nodes ({error})")

    def _join_a_round(self, group: WorkerGroup) -> None:
        """A node that dies while the round fills up is still counted in, and then never answers.

        torch's agents would all fail, though the others can meet again without that node.
        """
        handler = group.spec.rdzv_handler
        for rounds_left in reversed(range(_MOST_ROUNDS if elastic.is_dynamic(handler) else 1)):
            elastic.forget_the_workers_store(handler)
            try:
                super()._rendezvous(group)
                return
            except dist.DistStoreError:
                if not rounds_left:
                    raise
                say(["a node joined the rendezvous and then went silent, so the nodes meet again"])

    def _meet(self, group: Any) -> None:
        """No node passes this before all have stopped their old workers."""
        store, ranks = group.store, [worker.global_rank for worker in group.workers]
        node = Node(self._name, socket.gethostname(), ranks[0], len(ranks), elastic.hosts(store))
        self._exchange = exchange = Exchange(store, group.group_rank, group.group_world_size)

        def all_arrived() -> None:
            if not exchange.is_first_round:
                elastic.empty_the_workers_store(group.spec.rdzv_handler, store)

        self._history = exchange.meet(node, self._history, all_arrived)
        self._remaining_restarts = max(0, group.spec.max_restarts - self._history.restarts)

    def _leave(self, handler: Any) -> None:
        elastic.leave(handler)
        if self._exchange and self._exchange.nodes[self._exchange.index].hosts_store:
            say(["this node runs no more workers, and hosts the store until the job ends"])
            elastic.wait_for_the_end(handler)
        raise EvictedError

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        launch = f"{self._name}-{self._history.attempt}"
        with workers.recorded(self._log.folder, launch):
            pids: dict[int, Any] = super()._start_workers(worker_group)
        self._started = True
        self._reaper.guard(pids.values())
        context, ranks = self._pcontext, [worker.global_rank for worker in worker_group.workers]

        def look() -> list[Worker]:
            codes = elastic.exit_codes(context)
            return [Worker(ranks[local], pids[local], code) for local, code in codes.items()]

        if (exchange := self._exchange) is not None:
            can_shrink = elastic.can_shrink(worker_group.spec.rdzv_handler, len(exchange.nodes))
            self._watch = Watch(
                exchange, self._history, self._policy, can_shrink, self._log, launch, look
            )
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        watch, codes = self._watch, elastic.exit_codes(self._pcontext)
        if watch is not None and watch.decision is not None:
            return self._carry_out(watch.decision, worker_group)
        if watch is None or not watch.will_decide or self._is_overdue(codes):
            if watch is not None and watch.lost_the_store:
                self._remaining_restarts = 0
            return self._poll(worker_group)
        if codes != self._exit_codes:
            self._exit_codes = codes
            watch.wake()
        if not any(codes.values()):
            result = self._poll(worker_group)
            if result.state not in (WorkerState.SUCCEEDED, WorkerState.FAILED):
                return result
        return RunResult(WorkerState.HEALTHY)

    def _is_overdue(self, codes: dict[int, int | None]) -> bool:
        if any(codes.values()):
            self._failed_at = self._failed_at or time.monotonic()
        return (
            self._failed_at is not None and time.monotonic() > self._failed_at + _LONGEST_DECISION
        )

    def _poll(self, group: WorkerGroup) -> RunResult:
        """torch's poll, which stops the other workers if one has failed, and must then rest."""
        result: RunResult = self._held_back or super()._monitor_workers(group)
        if result.state in (WorkerState.SUCCEEDED, WorkerState.FAILED):
            self._held_back = result
        return result

    def _carry_out(self, decision: Decision, group: WorkerGroup) -> RunResult:
        if decision.action == "finish":
            return self._poll(group)
        if decision.action == "restart":
            self._remaining_restarts = max(1, self._remaining_restarts)
            return RunResult(WorkerState.UNHEALTHY)
        self._remaining_restarts = 0
        if decision.hung:
            self._stop_quickly()
        elif any(elastic.exit_codes(self._pcontext).values()):
            workers.send(self._pids().values(), signal.SIGCONT)
            return self._poll(group)
        raise GaveUpError

    def _pids(self) -> dict[int, int]:
        return self._pcontext.pids() if self._pcontext else {}

    def _stop_quickly(self) -> None:
        workers.stop(self._pids(), lambda: elastic.exit_codes(self._pcontext))

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        failed = worker_group.state != WorkerState.HEALTHY
        reason = "a worker has failed" if failed else "nodes have joined"
        notice = Notice("end", [f"restarting, since {reason}"], "restart", {"reason": reason})
        self._close_the_watch(None if failed else notice)
        if self._decision is None:  # The watch has failed.
            self._history.restarts += failed
            self._tell(notice)
            self._log.timeline.enter("restarting")
        elif not self._decision.gently:
            self._stop_quickly()
        super()._restart_workers(worker_group)

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **options: Any) -> None:
        super()._stop_workers(worker_group, *args, **options)
        workers.send(self._pids().values(), signal.SIGKILL)  # What dead workers left behind.
        self._reaper.guard([])
        self._pcontext = None

    def _shutdown(self, *args: Any, **options: Any) -> None:
        self._close_the_watch()
        workers.send(self._pids().values(), signal.SIGCONT)
        super()._shutdown(*args, **options)

    def _exit_barrier(self) -> None:
        if self._decision is None:  # Otherwise all nodes are known to have finished.
            super()._exit_barrier()  # type: ignore[no-untyped-call]

    def _close_the_watch(self, restart: Notice | None = None) -> None:
        if self._watch is not None:
            self._watch.close(restart)
            self._history = self._watch.history

    def _tell(self, notice: Notice) -> None:
        self._log.tell(self._history, notice)

    def end(self, error: BaseException | None) -> list[str]:
        """Close the account, and leave no process. Returns what should be printed last."""
        self._reaper.close(spare=error is None)
        decision, exchange = self._decision, self._exchange
        self._log.timeline.end_the_pause("hung")
        if isinstance(error, SignalException):
            self._tell(Notice("signal", [], "finish", {"signal": error.sigval.name}))
            return []
        if decision and exchange and self._watch and not self._watch.lost_the_store:
            if decision.action == "restart" and not isinstance(error, EvictedError):
                self._tell(Notice("rendezvous", [], "give_up", {"reason": str(error)}))
            elif decision.action != "restart":
                briefly(lambda: _part(exchange, decision), 40)
        elif error is None:
            self._tell(Notice("finish", [], "finish"))
        else:
            self._tell(Notice("end", [], "give_up", {"reason": type(error).__name__}))
        return self._watch.last_words if self._watch and error else []


def _part(exchange: Exchange, decision: Decision) -> None:
    with contextlib.suppress(dist.DistError):
        exchange.part(decision.present, patience=35)
