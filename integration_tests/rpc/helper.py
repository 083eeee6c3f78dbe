import functools
import gc
import os
import signal
import tempfile
import threading
from pathlib import Path

import psutil

from integration_tests import harness
from torchkeel import rpc


def _in_own_folder(body, rank, *args):
    gc.freeze()  # So that collecting need not visit all of torch.
    (rank.directory / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = str(rank.directory / "tmp")
    return body(rank, *args)


def start(body, world_size, *args, process_group=False, **options):
    wrapped = functools.partial(_in_own_folder, body)
    return harness.start_ranks(wrapped, world_size, *args, process_group=process_group, **options)


def run(body, world_size, *args, **options):
    with start(body, world_size, *args, **options) as job:
        return job.results()


def init(rank, backend=None, url=None, *, name=None, index=None, size=-1, **options):
    settings = rpc.RpcBackendOptions(init_method=url or rank.init_method(), **options)
    index = rank.index if index is None else index
    size = rank.world_size if size == -1 else size
    rpc.init_rpc(name or f"w{index}", backend, index, size, settings)


def tls(folder, name, signer, trusted=None):
    """Backend options with a new certificate."""
    signer.issue_cert("worker.test").private_key_and_cert_chain_pem.write_to_path(folder / name)
    (trusted or signer).cert_pem.write_to_path(folder / f"{name}.ca")
    return {"transport": "tcp", "tls_cert": folder / name, "tls_ca": folder / f"{name}.ca"}


def stop(process):
    os.kill(process, signal.SIGSTOP)
    harness.wait_until(lambda: psutil.Process(process).status() == "stopped", "it to stop")


def post(where, flag):
    (where.directory / flag).touch()


def wait_for(where, flag):
    harness.wait_until((where.directory / flag).exists, flag)


def meet(rank, name):
    post(rank, f"{name}{rank.index}")
    for index in range(rank.world_size):
        wait_for(rank, f"{name}{index}")


def holdings():
    """Threads, descriptors and shared mappings of this process."""
    gc.collect()
    maps = Path("/proc/self/maps")
    segments = maps.read_text().count("memfd:torchkeel") if maps.exists() else 0
    me = psutil.Process()
    return {"threads": me.num_threads(), "descriptors": me.num_fds(), "segments": segments}


def echo(value):
    return value


def whoami():
    return rpc.get_worker_info().name


def pid():
    return os.getpid()


def serving_thread():
    return threading.current_thread().name


def open_dedicated_connection(to):
    harness.wait_until(lambda: rpc.rpc_sync(to, serving_thread).endswith("dedicated"), "it")
