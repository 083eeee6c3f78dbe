"""Two hosts, as two network namespaces with a cable between them and no other way out."""

import ctypes
import os
import shutil
import ssl
import subprocess

import psutil
import pytest
import torch

from integration_tests.rpc.helper import (
    echo,
    init,
    meet,
    open_dedicated_connection,
    post,
    run,
    wait_for,
    whoami,
)
from torchkeel import rpc
from torchkeel.rpc._core import current

CLONE_NEWNET = 0x40000000
TCP = {"transport": "tcp"}  # The namespaces share their files, and so their Unix sockets.
IP = shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")


def ip(words, check=True):
    return subprocess.run([IP, *words.split()], check=check, timeout=60)


def become_a_host(rank):
    """Returns whether this system allows it."""
    if not IP or ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return False
    (rank.directory / f"pid{rank.index}").write_text(str(os.getpid()))
    meet(rank, "apart")
    if rank.index == 0:
        other = (rank.directory / "pid1").read_text()
        made = ip(f"link add cable0 type veth peer cable1 netns {other}", check=False)
        (rank.directory / "made").write_text(str(made.returncode))
    meet(rank, "cabled")
    if (rank.directory / "made").read_text() != "0":
        return False
    ip(f"address add 10.99.0.{rank.index + 1}/24 dev cable{rank.index}")
    ip(f"link set cable{rank.index} up")
    ip("link set lo up")
    meet(rank, "up")
    return True


def cut_the_cable(rank):
    ip("link set cable1 down")
    post(rank, "cut")
    return "an answer that cannot arrive"


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "tls"])
def test_hosts_listen_towards_the_master_and_notice_a_cable_cut_in_mid_call(encrypted):
    options = TCP if encrypted else TCP | {"tls": "off"}

    def body(rank):
        if not become_a_host(rank):
            return False
        with pytest.raises(rpc.InitError, match="TORCHKEEL_RPC_HOST"):
            init(rank, backend_options=options)
        init(rank, url="tcp://10.99.0.1:29500", heartbeat_timeout=4, backend_options=options)
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert listening == {f"10.99.0.{rank.index + 1}"}
        other, tensor = 1 - rank.index, torch.rand(1 << 20)
        open_dedicated_connection(other)
        assert torch.equal(rpc.rpc_sync(other, echo, (tensor,)), tensor)
        assert psutil.net_io_counters(pernic=True)[f"cable{rank.index}"].bytes_recv > tensor.nbytes
        streams = current.agent().endpoint.backend._streams.open.copy()
        assert {isinstance(stream.sock, ssl.SSLSocket) for stream in streams} == {encrypted}
        meet(rank, "talked")
        # Rank 0 loses its peer during a call, and rank 1 between two.
        call = (cut_the_cable, (rank,)) if rank.index == 0 else (whoami,)
        if rank.index == 1:
            wait_for(rank, "cut")
        with pytest.raises(rpc.PeerLostError, match=f"'w{other}'"):
            rpc.rpc_sync(other, *call, timeout=0)
        wait_for(rank, "cut")
        rpc.shutdown()
        return True

    if not all(run(body, 2)):
        pytest.skip("needs the right to make network namespaces, and `ip`")
