"""Two hosts, as two network namespaces with a cable between them and no other way out."""

import ctypes
import os
import shutil
import subprocess

import psutil
import pytest
import torch

from integration_tests.rpc.helper import echo, init, meet, open_a_lane, run, whoami
from torchkeel import rpc

CLONE_NEWNET = 0x40000000
TCP = {"transport": "tcp"}  # The namespaces share their files, and so their Unix sockets.


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def become_a_host(rank):
    """Returns whether this system allows it."""
    if not shutil.which("ip") or ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return False
    (rank.directory / f"pid{rank.index}").write_text(str(os.getpid()))
    meet(rank, "apart")
    if rank.index == 0:
        other = (rank.directory / "pid1").read_text()
        made = subprocess.run(f"ip link add cable0 type veth peer cable1 netns {other}".split())
        (rank.directory / "made").write_text(str(made.returncode))
    meet(rank, "cabled")
    if (rank.directory / "made").read_text() != "0":
        return False
    ip(f"address add 10.99.0.{rank.index + 1}/24 dev cable{rank.index}")
    ip(f"link set cable{rank.index} up")
    ip("link set lo up")
    meet(rank, "up")
    return True


def test_hosts_listen_towards_the_master_and_notice_a_cut_cable():
    def body(rank):
        if not become_a_host(rank):
            return False
        with pytest.raises(rpc.InitError, match="TORCHKEEL_RPC_HOST"):
            init(rank, backend_options=TCP)
        init(rank, url="tcp://10.99.0.1:29500", heartbeat_timeout=2, backend_options=TCP)
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert listening == {f"10.99.0.{rank.index + 1}"}
        other, tensor = 1 - rank.index, torch.rand(1 << 20)
        open_a_lane(other)
        assert torch.equal(rpc.rpc_sync(other, echo, (tensor,)), tensor)
        meet(rank, "talked")
        if rank.index == 0:
            ip("link set cable0 down")
        meet(rank, "cut")
        with pytest.raises(rpc.PeerLostError, match=f"'w{other}'"):
            rpc.rpc_sync(other, whoami, timeout=0)
        rpc.shutdown()
        return True

    if not all(run(body, 2)):
        pytest.skip("needs the right to make network namespaces, and `ip`")
