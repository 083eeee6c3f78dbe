"""Strangers at the ports that these tests' own workers opened on loopback."""

import contextlib
import json
import os
import pickle
import random
import socket
import ssl
import stat
import threading
from pathlib import Path

import pytest
import torch
import trustme
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from integration_tests.harness import wait_until
from integration_tests.rpc.helper import (
    echo,
    holdings,
    init,
    meet,
    open_dedicated_connection,
    run,
    tls,
    whoami,
)
from torchkeel import rpc
from torchkeel.rpc._backends import process_group
from torchkeel.rpc._backends.socket import connector, frames, handshake
from torchkeel.rpc._backends.socket import tls as transport_security
from torchkeel.rpc._core import current, wire


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def connect(peer):
    address = json.loads(peer.address)
    return socket.create_connection((address["host"], address["port"]), timeout=60)


def is_dropped(sock):
    with sock, contextlib.suppress(ConnectionError):
        while sock.recv(4096):
            pass
    return True


def shake(sock, key, me, peer):
    try:
        next(handshake.dial(sock, key, me, peer.incarnation, handshake.DEDICATED))
    except StopIteration as finished:
        return finished.value
    raise AssertionError("a blocking socket never has to wait")


def test_strangers_are_dropped_run_nothing_and_disturb_no_call():
    def body(rank):
        init(rank, backend_options={"tls": "off"})
        if rank.index == 0:
            agent = current.agent().endpoint
            peer, marker = agent.peers.find(1).peer, rank.directory / "unpickled"
            call = wire.HEADER.pack(wire.CALL, 0, agent.me.key, 1, 0) + pickle.dumps(Touch(marker))
            rpc.rpc_sync(1, whoami)
            before = rpc.rpc_sync(1, holdings)
            silent = [connect(peer) for _ in range(connector.MAX_HANDSHAKES + 50)]
            during = rpc.rpc_sync(1, holdings)
            assert during["descriptors"] <= before["descriptors"] + connector.MAX_HANDSHAKES + 2
            assert during["threads"] <= before["threads"] + 4
            for junk in (random.Random(0).randbytes(5000), b"\xff" * 99, *frames.encode([call])):
                (sock := connect(peer)).sendall(junk)
                assert is_dropped(sock)
            with connect(peer) as sock, pytest.raises(handshake.AuthenticationError):
                shake(sock, bytes(32), agent.me.key, peer)
            sock = connect(peer)
            assert shake(sock, agent.backend.config.key, 5, peer) == handshake.ACCEPTED
            sock.sendall(frames.PREFIX.pack(0, 0, 1 << 60))
            assert is_dropped(sock)
            assert all(map(is_dropped, silent))
            assert rpc.rpc_sync(1, whoami) == "w1"
            assert not marker.exists()
        rpc.shutdown()

    run(body, 2)


def test_a_listener_without_the_key_or_a_replayed_proof_is_refused():
    def converse(*sides):
        pending = list(sides)
        while pending:
            side = pending.pop(0)
            with contextlib.suppress(StopIteration):
                next(side)
                pending.append(side)

    def pair():
        ends = socket.socketpair()
        for end in ends:
            stack.enter_context(end).setblocking(False)
        return ends

    def listener(sock):
        return handshake.listen(sock, b"key", 2, b"", lambda *_: handshake.ACCEPTED)

    with contextlib.ExitStack() as stack:
        near, far = pair()
        far.send(handshake.MAGIC + bytes(32) + bytes([handshake.ACCEPTED]) + bytes(32))
        with pytest.raises(handshake.AuthenticationError):
            converse(handshake.dial(near, b"key", 1, 2, handshake.SHARED))
        overheard = far.recv(4096)
        near, far = pair()
        near.send(overheard)
        with pytest.raises(handshake.AuthenticationError):
            converse(listener(far))
        near, far = pair()
        converse(listener(far), handshake.dial(near, b"key", 1, 2, handshake.SHARED))


def modes_of_segments():
    for path in Path("/proc/self/fd").iterdir():
        try:
            held = os.open(path, os.O_PATH)  # Other threads close and reuse descriptors.
        except FileNotFoundError:
            continue
        try:
            if "memfd:torchkeel" in str(Path(f"/proc/self/fd/{held}").readlink()):
                yield os.fstat(held).st_mode
        finally:
            os.close(held)


def test_the_store_has_no_key_and_local_things_are_the_users_alone():
    def body(rank):
        init(rank)
        kept = rpc.rpc_sync(1 - rank.index, echo, (torch.ones(1 << 18),))
        store = (rank.directory / "store.rendezvous").read_bytes()
        key = current.agent().endpoint.backend.config.key
        for secret in (key, key.hex().encode(), os.environ["TORCHKEEL_RPC_KEY"].encode()):
            assert secret not in store
        segments = list(modes_of_segments())
        sockets = [path.stat().st_mode for path in rank.directory.glob("tmp/*.sock")]
        shares = hasattr(os, "memfd_create")  # conda's Python is built without it.
        assert (len(sockets), bool(segments), kept.sum()) == (2, shares, 1 << 18)
        assert set(map(stat.S_IMODE, segments + sockets)) == {0o600}
        meet(rank, "looked")
        rpc.shutdown()

    run(body, 2)


def cipher_with_a_wrong_key(channel):
    return Cipher(algorithms.AES(bytes(32)), modes.GCM(bytes(12)))


def test_a_forged_gloo_message_is_not_unpickled():
    def body(rank):
        init(rank, "process_group")
        marker = rank.directory / "unpickled"
        meet(rank, "started")
        if rank.index == 0:
            process_group._Channel._cipher = cipher_with_a_wrong_key
            rpc.rpc_async(1, echo, (Touch(marker),))
        else:
            wait_until(lambda: len(rpc.list_workers()) == 1, "the forger to be dropped")
            with pytest.raises(rpc.PeerLostError, match="failed authentication"):
                rpc.rpc_sync(0, whoami)
        meet(rank, "done")
        rpc.shutdown(graceful=False)
        return marker.exists()

    assert run(body, 2) == [False, False]


def relayed(connect, seen, flips):
    """This worker's TCP connections pass through a relay, which flips a bit once asked to."""

    def pump(source, sink):
        with contextlib.suppress(OSError), source:
            while data := bytearray(source.recv(1 << 16)):
                seen.extend(data)
                if len(data) > 10_000 and flips:
                    data[5000] ^= flips.pop()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def relay(listener, target):
        with listener:
            near, far = listener.accept()[0], socket.create_connection(target)
        threading.Thread(target=pump, args=(far, near), daemon=True).start()
        pump(near, far)

    def connect_ex(sock, target):
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        threading.Thread(target=relay, args=(listener, target), daemon=True).start()
        return connect(sock, address)

    return connect_ex


def test_by_default_tcp_can_be_neither_read_nor_changed_nor_joined_without_the_key():
    def body(rank):
        seen, flips, tensor = bytearray(), [], torch.full((1 << 16,), 1.5)
        socket.socket.connect_ex = relayed(socket.socket.connect_ex, seen, flips)
        init(rank, backend_options={"transport": "tcp"})
        if rank.index == 0:
            assert torch.equal(rpc.rpc_async(1, echo, (tensor,)).wait(), tensor)
            assert len(seen) > tensor.nbytes
            assert tensor[:8].numpy().tobytes() not in seen
            peer = current.agent().endpoint.peers.find(1).peer
            stranger = transport_security._from_key(bytes(32)).client
            with pytest.raises(ssl.SSLCertVerificationError), connect(peer) as sock:
                stranger.wrap_socket(sock)
            stranger.verify_mode = ssl.CERT_NONE
            with stranger.wrap_socket(connect(peer)) as sock, contextlib.suppress(OSError):
                assert sock.recv(1) == b""
            flips.append(0x40)
            with pytest.raises(rpc.PeerLostError):
                rpc.rpc_async(1, echo, (tensor,)).wait()
        meet(rank, "done")
        rpc.shutdown(graceful=False)

    run(body, 2)


def test_tls_carries_calls_and_a_wrong_set_up_is_named(tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    good = [tls(tmp_path, f"good{index}", ours) for index in range(2)]
    unsigned, foreign = tls(tmp_path, "unsigned", theirs, ours), tls(tmp_path, "foreign", theirs)

    def body(rank):
        for options, text in (
            ({"tls": "off"}, "uses TLS"),
            (unsigned, "cannot use the certificate"),
        ):
            with pytest.raises(rpc.InitError, match=text):
                init(rank, backend_options=options if rank.index else good[0])
        init(rank, backend_options=good[rank.index])
        other, tensor = 1 - rank.index, torch.rand(1 << 21)
        open_dedicated_connection(other)
        futures = [rpc.rpc_async(other, echo, (value,)) for value in [tensor, *range(200)]]
        assert torch.equal(rpc.rpc_sync(other, echo, (tensor,)), futures[0].wait())
        assert torch.futures.wait_all(futures[1:]) == list(range(200))
        assert {
            s.sock.version() for s in current.agent().endpoint.backend._streams.open.copy()
        } == {"TLSv1.3"}
        meet(rank, "looked")
        rpc.shutdown()
        init(rank, backend_options=foreign if rank.index else good[0])
        with pytest.raises(rpc.PeerLostError, match="authentication failed"):
            rpc.rpc_sync(other, whoami)
        meet(rank, "refused")
        rpc.shutdown()

    run(body, 2)
