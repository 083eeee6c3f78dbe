"""The steps of `init_rpc`, and the undoing of them."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import time
from collections.abc import Callable

from torchkeel.rpc import _registry
from torchkeel.rpc._backend import Backend, BackendConfig, Peer
from torchkeel.rpc._core import current, rref, wire
from torchkeel.rpc._core.agent import Agent
from torchkeel.rpc._core.peers import WorkerInfo
from torchkeel.rpc._errors import InitError, UnknownBackendError, choices
from torchkeel.rpc._options import RpcBackendOptions
from torchkeel.rpc._rendezvous import address as addresses
from torchkeel.rpc._rendezvous import key as keys
from torchkeel.rpc._rendezvous import worker_record
from torchkeel.rpc._rendezvous.dynamic import Member
from torchkeel.rpc._rendezvous.static import LINGER, Decided, Round
from torchkeel.rpc._rendezvous.store import BackendStore, Store, StoreLostError

_INIT_TIMEOUT = 600


class Launch:
    def __init__(
        self,
        name: str,
        backend: object,
        options: RpcBackendOptions,
        training: Callable[[Agent], None],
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
        shares = default is None or default.endpoint.backend.in_process
        if not shares or (bound is not None and not bound.endpoint.closed):
            raise InitError(current.ALREADY)
        options = self._options
        try:
            rendezvous = addresses.locate(options.init_method, rank, world_size)
            timeout = addresses.setting(
                options.init_timeout, "TORCHKEEL_RPC_INIT_TIMEOUT", _INIT_TIMEOUT
            )
            self._timeout = min(timeout or 1e6, 1e6)
            self._deadline = time.monotonic() + self._timeout
            if rendezvous.world_size is None:
                self._join(rendezvous)
            else:
                self._meet(rendezvous, rendezvous.world_size)
        except BaseException as error:
            self._undo()
            if isinstance(error, InitError) and self._agent is None:
                self._prefer_a_wrong_name(error)
            raise
        agent = self._agent
        assert agent is not None
        current.bound.set(agent if agent.endpoint.backend.in_process else None)
        agent.open()
        return agent

    def _prefer_a_wrong_name(self, error: InitError) -> None:
        """With no rendezvous to tell the others through, the caller still learns of it."""
        if not isinstance(error, UnknownBackendError) and self._has_a_wrong_name():
            _registry.load(_registry.canonical(self._backend))

    def _has_a_wrong_name(self) -> bool:
        return isinstance(self._backend, str) and not _registry.is_backend_registered(self._backend)

    def _open(self, rendezvous: addresses.RendezvousAddress) -> Store:
        host = addresses.chosen_host(self._options)
        try:
            everywhere = host is not None and not addresses.is_loopback(addresses.resolve(host))
        except InitError:
            everywhere = False
        try:
            return Store(rendezvous, self._deadline, everywhere)
        except StoreLostError as error:
            if rendezvous.hosts_store:
                raise InitError(_port_taken(rendezvous), 0) from None
            raise error

    def _meet(self, rendezvous: addresses.RendezvousAddress, world_size: int) -> None:
        if world_size < 1:
            raise InitError(f"world_size: expected 1 or more, found {world_size}")
        if self._has_a_wrong_name():  # Then it waits for rank 0 only to tell it so.
            self._deadline = min(self._deadline, time.monotonic() + LINGER)
        hasty_until = min(time.monotonic() + 1, self._deadline - 0.5)
        while True:
            store = attempt = None
            try:
                store = self._open(rendezvous)
                patient = store.port_was_taken or time.monotonic() > hasty_until
                attempt = Round(store, world_size, self._timeout, patient)
                self._take_part(attempt, world_size)
                return
            except StoreLostError as error:
                self._undo()
                if store is not None:
                    store.close()
                met = attempt is not None and attempt.met_the_host
                if met or not rendezvous.rank_0_hosts or rendezvous.hosts_store or self._is_late():
                    blame = "rank 0 was lost while starting: " if rendezvous.rank_0_hosts else ""
                    raise InitError(f"{blame}{error}", 0 if blame else None) from None
                time.sleep(0.05)  # That was the store of rank 0's previous attempt.
            except BaseException as error:
                if attempt is None and store is not None:
                    store.close()
                    if store.port_was_taken and isinstance(error, InitError):
                        raise InitError(_port_taken(rendezvous), 0) from None
                raise

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _take_part(self, attempt: Round, world_size: int) -> None:
        store, rank = attempt.store, attempt.rank
        try:
            if store.port_was_taken:
                raise InitError(_port_taken(store.rendezvous))
            if not 0 <= rank < world_size:
                raise InitError(f"rank: expected 0 to {world_size - 1}, found {rank}")
            agent, mine = self._build(store, BackendStore(store, attempt.prefix, attempt.wait))
            attempt.check()
            for record in attempt.publish(mine, self._key):
                agent.membership.add(record.peer)
            attempt.agree("introduced")
            agent.endpoint.backend.start()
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
            outcome = attempt.fail(str(own))
            if outcome.cause and self._agent is not None and outcome.cause != str(own):
                return InitError(outcome.cause, outcome.rank)
        return own

    def _own(self, rank: int, error: BaseException) -> InitError:
        kind = UnknownBackendError if isinstance(error, UnknownBackendError) else InitError
        cause = str(error) if isinstance(error, InitError) else f"{type(error).__name__}: {error}"
        return kind(f"rank {rank} ({self._name!r:.140}) failed to start: {cause}", rank)

    def _join(self, rendezvous: addresses.RendezvousAddress) -> None:
        store = member = None
        try:
            _registry.load(_registry.canonical(self._backend))
            if rendezvous.rank < 0:
                raise InitError(f"rank: expected 0 or more, found {rendezvous.rank}")
            store = self._open(rendezvous)
            if store.port_was_taken:
                raise InitError(_port_taken(rendezvous))
            agent, mine = self._build(store, BackendStore(store, "dynamic/", self._waiter(store)))
            if not agent.endpoint.backend.adds_peers:
                raise InitError(
                    f"backend {mine.backend!r} cannot form a dynamic group; pass world_size"
                )
            member = Member(agent, store, mine, self._key)
            agent.on_close.append(member.close)
            agent.membership.add(mine.peer)
            agent.endpoint.on_loss.append(member.on_loss)
            agent.endpoint.backend.start()
            agent.membership.start_heartbeats(self._heartbeat)
            member.join()
        except BaseException as error:
            self._undo()
            if store is not None and member is None:
                store.close()
            if not isinstance(error, Exception):
                raise
            own = self._own(rendezvous.rank, error)
            raise own from (None if isinstance(error, InitError) else error)

    def _waiter(self, store: Store) -> Callable[[list[str]], None]:
        def wait(names: list[str]) -> None:
            while not store.has(names):
                if self._is_late():
                    raise InitError(f"the backend waited {self._timeout:g} s for {names}")
                time.sleep(0.01)

        return wait

    def _build(self, store: Store, lent: BackendStore) -> tuple[Agent, worker_record.WorkerRecord]:
        rendezvous, options = store.rendezvous, self._options
        kind = _registry.canonical(self._backend)
        factory = _registry.load(kind)
        WorkerInfo(self._name, rendezvous.rank)
        self._heartbeat = addresses.setting(
            options.heartbeat_timeout, "TORCHKEEL_RPC_HEARTBEAT_TIMEOUT", 60
        )
        if options.key is not None or getattr(factory, "in_process", False) is not True:
            self._key = keys.find(options.key)
        host = addresses.listening_host(rendezvous, options)
        incarnation = secrets.randbits(63) or 1
        me = Peer(name=self._name, rank=rendezvous.rank, incarnation=incarnation, address="")
        agent = self._agent = Agent(me, options, rendezvous.world_size is None, rref.from_handle)
        self._training(agent)
        backend = factory(
            BackendConfig(
                name=me.name,
                rank=me.rank,
                world_size=rendezvous.world_size,
                incarnation=incarnation,
                host=host,
                key=self._key,
                inbox=agent,
                store=lent,
                timeout=self._timeout,
                options=dict(options.backend_options),
            )
        )
        if not isinstance(backend, Backend):
            raise InitError(f"backend {kind!r}: expected its factory to return a Backend")
        agent.endpoint.backend = backend
        for name in options.backend_options.keys() - set(backend.option_names):
            known = choices(str(name), backend.option_names)
            raise InitError(f"backend {kind!r} has no option {name!r}; {known}")
        current.register(agent)
        address = backend.address()
        if not isinstance(address, str):
            raise InitError(f"backend {kind!r}: expected a str from address(), found {address!r}")
        return agent, worker_record.WorkerRecord(
            name=me.name,
            rank=me.rank,
            incarnation=incarnation,
            address=address,
            world_size=rendezvous.world_size,
            backend=kind,
            version=wire.VERSION,
            host=host,
            machine=worker_record.machine(),
            processes=worker_record.process_space(),
            pid=os.getpid(),
        )

    def _undo(self) -> None:
        if self._agent is not None:
            # A backend's second failure must not hide the first.
            with contextlib.suppress(Exception):
                self._agent.close()


def _port_taken(rendezvous: addresses.RendezvousAddress) -> str:
    return (
        f"cannot host the store on {rendezvous.master}, since the port is in use: either rank 0 "
        "is not unique, or another program has the port; choose another"
    )


@atexit.register
def _close_all() -> None:
    for agent in list(current.running):
        agent.close(linger=0)
