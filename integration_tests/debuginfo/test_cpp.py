"""A real operator, compiled against the shipped header."""

import asyncio
import math
import multiprocessing
import shutil
import sys
import sysconfig
import threading
import time
from pathlib import Path

import pytest
import torch

from integration_tests.harness import run_command, run_ranks
from torchkeel.debuginfo import (
    INFERENCE_CONTEXT,
    InferenceContext,
    Key,
    include_dir,
    install,
    scope,
)
from torchkeel.debuginfo._doctor.paths import backward_on_a_device_thread, prepare_device


def build(library):
    home = Path(torch.__file__).parent
    prefix = Path(sys.prefix)  # conda keeps torch's headers and libraries there.
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    run_command(
        [
            *["g++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", abi],
            *["-I", include_dir(), "-isystem", home / "include"],
            *["-isystem", sysconfig.get_path("include"), Path(__file__).with_name("operator.cpp")],
            *["-isystem", prefix / "include", "-L", prefix / "lib"],
            *["-L", home / "lib", "-lc10", "-ltorch_cpu", "-o", library],
        ],
        timeout=280,
    )


def reads_each_type(ops):
    values = {"s": "é語", "nul": "a\0b", "long": "x" * 10**5, "i": -(2**63), "f": 0.1, "b": True}
    with scope(i=1, gone="outer", inf=-math.inf), scope(**values, gone=None, thing=object()):
        assert [ops.text(name) for name in ("s", "nul", "long")] == list(values.values())[:3]
        assert (ops.integer("i"), ops.real("f"), ops.flag("b")) == (-(2**63), 0.1, True)
        assert (ops.real("inf"), ops.text("gone"), ops.text("absent")) == (-math.inf, None, None)
        with pytest.raises(TypeError, match="key 'thing'"):
            ops.integer("thing")
    with Key("cpp.token", str, secret=True).scope("hunter2"):
        assert ops.text("cpp.token") == "hunter2"
    assert ops.integer("i") is None


def publishes_the_request(ops):
    assert ops.published() == "none, then none"
    with INFERENCE_CONTEXT.scope(InferenceContext("r1", "m", deadline=time.monotonic() + 100)):
        assert 50 < ops.remaining() <= 100
        with torch.autograd.profiler.profile():
            assert ops.published() == "r1 m, then none"
        with INFERENCE_CONTEXT.scope(InferenceContext("r2")):
            assert (ops.published(), ops.remaining()) == ("r2 -, then none", math.inf)


def follows_torchs_threads(ops):
    with scope(request="a"):
        assert ops.launched("request") == "a"
        found = []
        backward_on_a_device_thread(lambda: found.append(ops.text("request")))
        assert found == ["a"]
    assert ops.launched("request") is None


def follows_tasks(ops):
    async def request(name):
        with scope(request=name):
            await asyncio.sleep(0)
            return ops.text("request"), await asyncio.to_thread(ops.text, "request")

    async def main():
        return await asyncio.gather(request("a"), request("b"))

    assert asyncio.run(main()) == [(None, None)] * 2
    with install():
        assert asyncio.run(main()) == [("a", "a"), ("b", "b")]


def forgets_what_a_worker_inherited(ops):
    def serve(pipe):
        with scope(worker=1):
            while pipe.recv():
                pipe.send((ops.text("service"), ops.text("request"), ops.integer("worker")))

    for kind in (multiprocessing.Process, threading.Thread):
        near, far = multiprocessing.Pipe()
        with install(), scope(service="s"):
            with scope(request="a"):
                (worker := kind(target=serve, args=(far,))).start()
                near.send(True)
                assert near.recv() == ("s", "a", 1)
            near.send(True)
            assert near.recv() == ("s", None, 1)
        near.send(False)
        worker.join()


def check_all(rank, library):
    """In one test, since compiling is most of the cost and xdist would repeat it for each."""
    prepare_device()
    torch.ops.load_library(library)
    for check in (reads_each_type, publishes_the_request, follows_torchs_threads, follows_tasks):
        check(torch.ops.debuginfo_cpp)
    forgets_what_a_worker_inherited(torch.ops.debuginfo_cpp)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_compiled_operator_reads_values_without_the_gil(tmp_path):
    build(tmp_path / "operator.so")
    run_ranks(check_all, 1, tmp_path / "operator.so", process_group=False)
