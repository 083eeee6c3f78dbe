"""The steps of `init_rpc`, and the undoing of them."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable

from torchkeel.rpc import _registry
from torchkeel.rpc._backend import Backend, BackendConfig, Peer
from torchkeel.rpc._core import current, wire
from torchkeel.rpc._core.agent import Agent, Training
from torchkeel.rpc._core.peers import WorkerInfo
from torchkeel.rpc._errors import InitError, UnknownBackendError, choices
from torchkeel.rpc._options import RpcBackendOptions
from torchkeel.rpc._start import card as cards
from torchkeel.rpc._start import key as keys
from torchkeel.rpc._start import place as places
from torchkeel.rpc._start.board import Board, LentStore, StoreLostError
from torchkeel.rpc._start.dynamic import Member
from torchkeel.rpc._start.fixed import LINGER, Decided, Round

_ALREADY = "RPC is already initialized in this process; call shutdown() first"
_lock = threading.Lock()


class Launch:
    def __init__(
        self,
        name: str,
        backend: object,
        options: RpcBackendOptions,
        training: Callable[[Agent], Training],
    ) -> None:
        self._name = name
        self._backend = backend
        self._options = options
        self._training = training
        self._agent: Agent | None = None
        self._key = bytes(32)

    def run(self, rank: int, world_size: int | None) -> Agent:
        bound = current.bound.get()
        default = current.default
        shares = default is None or default.backend.in_process
        if not shares or (bound is not None and not bound.closed):
            raise InitError(_ALREADY)
        options = self._options
        try:
            place = places.locate(options.init_method, rank, world_size)
            usual = max(options.rpc_timeout or 600, 3)
            timeout = places.setting(options.init_timeout, "TORCHKEEL_RPC_INIT_TIMEOUT", usual)
            self._timeout = min(timeout or 1e6, 1e6)
            self._deadline = time.monotonic() + self._timeout
            if place.world_size is None:
                self._join(place)
            else:
                self._meet(place, place.world_size)
        except BaseException as error:
            self._undo()
            if isinstance(error, InitError) and self._agent is None:
                self._prefer_a_wrong_name(error)
            raise
        agent = self._agent
        assert agent is not None
        current.bound.set(agent if agent.backend.in_process else None)
        agent.open()
        return agent

    def _prefer_a_wrong_name(self, error: InitError) -> None:
        """With no rendezvous to tell the others through, the caller still learns of it."""
        if not isinstance(error, UnknownBackendError) and self._has_a_wrong_name():
            _registry.load(_registry.canonical(self._backend))

    def _has_a_wrong_name(self) -> bool:
        return isinstance(self._backend, str) and not _registry.is_backend_registered(self._backend)

    def _open(self, place: places.Place) -> Board:
        host = places.chosen_host(self._options)
        try:
            everywhere = host is not None and not places.is_loopback(places.resolve(host))
        except InitError:
            everywhere = False
        try:
            return Board(place, self._deadline, everywhere)
        except StoreLostError as error:
            if place.hosts_store:
                raise InitError(_port_taken(place), 0) from None
            raise error

    def _meet(self, place: places.Place, world_size: int) -> None:
        if world_size < 1:
            raise InitError(f"world_size: expected 1 or more, found {world_size}")
        if self._has_a_wrong_name():  # Then it waits for rank 0 only to tell it so.
            self._deadline = min(self._deadline, time.monotonic() + LINGER)
        hasty_until = min(time.monotonic() + 1, self._deadline - 0.5)
        while True:
            board = attempt = None
            try:
                board = self._open(place)
                patient = board.port_was_taken or time.monotonic() > hasty_until
                attempt = Round(board, world_size, self._timeout, patient)
                self._take_part(attempt, world_size)
                return
            except StoreLostError as error:
                self._undo()
                if board is not None:
                    board.close()
                met = attempt is not None and attempt.met_the_host
                if met or not place.rank_0_hosts or place.hosts_store or self._is_late():
                    blame = "rank 0 was lost while starting: " if place.rank_0_hosts else ""
                    raise InitError(f"{blame}{error}", 0 if blame else None) from None
                time.sleep(0.05)  # That was the store of rank 0's previous attempt.
            except BaseException as error:
                if attempt is None and board is not None:
                    board.close()
                    if board.port_was_taken and isinstance(error, InitError):
                        raise InitError(_port_taken(place), 0) from None
                raise

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _take_part(self, attempt: Round, world_size: int) -> None:
        board, rank = attempt.board, attempt.rank
        try:
            if board.port_was_taken:
                raise InitError(_port_taken(board.place))
            if not 0 <= rank < world_size:
                raise InitError(f"rank: expected 0 to {world_size - 1}, found {rank}")
            agent, mine = self._build(board, LentStore(board, attempt.prefix, attempt.wait))
            attempt.check()
            for card in attempt.publish(mine, self._key):
                agent.membership.add(card.peer)
            attempt.agree("introduced")
            agent.backend.start()
            attempt.commit()
        except StoreLostError:
            raise
        except BaseException as error:
            raised = self._explain(attempt, error)
            self._undo()
            attempt.leave()
            if not isinstance(error, Exception):
                raise
            raise raised from (None if isinstance(error, InitError) else error)
        agent.on_close.append(attempt.close)
        attempt.leave()
        agent.membership.start_heartbeats(self._heartbeat)

    def _explain(self, attempt: Round, error: BaseException) -> InitError:
        """Publish our own failure, unless it only follows from another's."""
        if isinstance(error, Decided):
            return InitError(str(error), error.rank)
        own = self._own(attempt.rank, error)
        with contextlib.suppress(StoreLostError):
            verdict = attempt.fail(str(own))
            if verdict.cause and self._agent is not None and verdict.cause != str(own):
                return InitError(verdict.cause, verdict.rank)
        return own

    def _own(self, rank: int, error: BaseException) -> InitError:
        kind = UnknownBackendError if isinstance(error, UnknownBackendError) else InitError
        cause = str(error) if isinstance(error, InitError) else f"{type(error).__name__}: {error}"
        return kind(f"rank {rank} ({self._name!r:.140}) failed to start: {cause}", rank)

    def _join(self, place: places.Place) -> None:
        board = member = None
        try:
            _registry.load(_registry.canonical(self._backend))
            if place.rank < 0:
                raise InitError(f"rank: expected 0 or more, found {place.rank}")
            board = self._open(place)
            if board.port_was_taken:
                raise InitError(_port_taken(place))
            agent, mine = self._build(board, LentStore(board, "dynamic/", self._waiter(board)))
            if not agent.backend.adds_peers:
                raise InitError(
                    f"backend {mine.backend!r} cannot form a dynamic group; pass world_size"
                )
            member = Member(agent, board, mine, self._key)
            agent.on_close.append(member.close)
            agent.membership.add(mine.peer)
            agent.membership.on_loss.append(member.on_loss)
            agent.backend.start()
            agent.membership.start_heartbeats(self._heartbeat)
            member.join()
        except BaseException as error:
            self._undo()
            if board is not None and member is None:
                board.close()
            if not isinstance(error, Exception):
                raise
            own = self._own(place.rank, error)
            raise own from (None if isinstance(error, InitError) else error)

    def _waiter(self, board: Board) -> Callable[[list[str]], None]:
        def wait(names: list[str]) -> None:
            while not board.has(names):
                if self._is_late():
                    raise InitError(f"the backend waited {self._timeout:g} s for {names}")
                time.sleep(0.01)

        return wait

    def _build(self, board: Board, store: LentStore) -> tuple[Agent, cards.Card]:
        place, options = board.place, self._options
        kind = _registry.canonical(self._backend)
        factory = _registry.load(kind)
        WorkerInfo(self._name, place.rank)
        self._heartbeat = places.setting(
            options.heartbeat_timeout, "TORCHKEEL_RPC_HEARTBEAT_TIMEOUT", 60
        )
        if options.key is not None or getattr(factory, "in_process", False) is not True:
            self._key = keys.find(options.key)
        host = places.listening_host(place, options)
        incarnation = secrets.randbits(63) or 1
        me = Peer(name=self._name, rank=place.rank, incarnation=incarnation, address="")
        agent = self._agent = Agent(me, options, dynamic=place.world_size is None)
        agent.training = self._training(agent)
        backend = factory(
            BackendConfig(
                name=me.name,
                rank=me.rank,
                world_size=place.world_size,
                incarnation=incarnation,
                host=host,
                key=self._key,
                inbox=agent,
                store=store,
                timeout=self._timeout,
                options=dict(options.backend_options),
            )
        )
        if not isinstance(backend, Backend):
            raise InitError(f"backend {kind!r}: expected its factory to return a Backend")
        agent.backend = backend
        for name in options.backend_options.keys() - set(backend.option_names):
            known = choices(str(name), backend.option_names)
            raise InitError(f"backend {kind!r} has no option {name!r}; {known}")
        with _lock:
            if not backend.in_process:
                if current.default is not None:
                    raise InitError(_ALREADY)
                current.default = agent
            current.running.append(agent)
        address = backend.address()
        if not isinstance(address, str):
            raise InitError(f"backend {kind!r}: expected a str from address(), found {address!r}")
        return agent, cards.Card(
            name=me.name,
            rank=me.rank,
            incarnation=incarnation,
            address=address,
            world_size=place.world_size,
            backend=kind,
            version=wire.VERSION,
            host=host,
            machine=cards.machine(),
            processes=cards.process_space(),
            pid=os.getpid(),
        )

    def _undo(self) -> None:
        if self._agent is not None:
            # A backend's second failure must not hide the first.
            with contextlib.suppress(Exception):
                self._agent.close()


def _port_taken(place: places.Place) -> str:
    return (
        f"cannot host the store on {place.master}, since the port is in use: either rank 0 "
        "is not unique, or another program has the port; choose another"
    )


@atexit.register
def _close_all() -> None:
    for agent in list(current.running):
        agent.close(linger=0)
