"""A real three-node Slurm, from Debian's packages, that only this machine's tests can reach.

    with slurm_cluster() as cluster:
        monkeypatch.setenv("PATH", cluster.path)  # sbatch, squeue and the rest now reach it

The daemons live in network, mount, host-name and process namespaces of their own, with only
loopback up, and end with the block. There is no accounting, so `sacct` does not work. Each replica
of a TorchX job takes a whole node.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from integration_tests.harness import start_command, wait_until

NODES = ("node1", "node2", "node3")
INSTALL = "apt-get install --no-install-recommends slurm-wlm munge iproute2"
_CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "sacct")
_TOOLS = ("slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", *_CLIENTS)

_CONFIG = """\
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1,sched_interval=1
MessageTimeout=60
MinJobAge=3600
MpiDefault=none
ReturnToService=2
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""

# Without a second address on `lo`, getaddrinfo finds no configured family and look-ups fail.
_START = """\
set -e
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
echo head > /proc/sys/kernel/hostname
mount --bind hosts /etc/hosts
munged -F --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket \
    --pid-file=$PWD/munge.pid --seed-file=$PWD/munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
for node in "$@"; do slurmd -D -N $node & done
touch started
wait
"""


class SlurmMissing(RuntimeError):
    pass


@dataclass(frozen=True, slots=True)
class Cluster:
    home: Path

    @property
    def path(self) -> str:
        """A PATH whose Slurm commands enter the cluster's namespaces."""
        return f"{self.home / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def run(self, client: str, *args: str, check: bool = True) -> str:
        argv = [self.home / "bin" / client, *args]
        return subprocess.run(argv, capture_output=True, text=True, timeout=120, check=check).stdout


def _find_tools() -> dict[str, str]:
    path = os.pathsep.join((os.environ["PATH"], "/usr/sbin", "/sbin"))
    tools = {name: shutil.which(name, path=path) or "" for name in _TOOLS}
    if missing := [name for name, found in tools.items() if not found]:
        raise SlurmMissing(f"found no {', '.join(missing)}; on Debian or Ubuntu: {INSTALL}")
    if subprocess.run([tools["unshare"], "--net", "--mount", "true"]).returncode or os.geteuid():
        raise SlurmMissing("the test cluster needs root, and the right to make namespaces")
    return tools


@contextlib.contextmanager
def slurm_cluster() -> Iterator[Cluster]:
    tools = _find_tools()
    # Not pytest's folder: a socket's path holds about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        home = Path(name)
        nodes = "\n".join(
            f"NodeName={node} NodeHostname=head NodeAddr=127.0.0.1 Port={port} "
            "CPUs=4 RealMemory=8000"
            for port, node in enumerate(NODES, 17001)
        )
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, nodes=nodes))
        (home / "hosts").write_text(f"127.0.0.1 localhost head {' '.join(NODES)}\n")
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        for folder in ("bin", "state", *(f"spool-{node}" for node in NODES)):
            (home / folder).mkdir()
        env = {
            "SLURM_CONF": str(home / "slurm.conf"),
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        }
        isolate = ["--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        argv = [tools["unshare"], *isolate, "sh", "-c", _START, "sh", *NODES]
        with start_command(argv, env=env, cwd=home) as daemons:
            enter = [
                tools["nsenter"],
                f"--target={daemons.process.pid}",
                "--net",
                "--uts",
                "--mount",
            ]
            for client in _CLIENTS:
                # Entering a mount namespace resets the working directory.
                command = f'{shlex.join(enter)} env --chdir="$PWD" {tools[client]} "$@"'
                script = f"#!/bin/sh\nexport SLURM_CONF={env['SLURM_CONF']}\nexec {command}\n"
                (home / "bin" / client).write_text(script)
                (home / "bin" / client).chmod(0o755)
            cluster = Cluster(home)

            def ready() -> bool:
                assert daemons.process.poll() is None, daemons.stderr
                if not (home / "started").exists():
                    return False
                states = cluster.run("sinfo", "--noheader", "--Node", "--format=%t", check=False)
                return states.split() == ["idle"] * len(NODES)

            try:
                wait_until(ready, "three idle Slurm nodes", 120)
                yield cluster
            except BaseException as error:
                error.add_note(f"Slurm's daemons said:\n{daemons.stderr[-4000:]}")
                raise
