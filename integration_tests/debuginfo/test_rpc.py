"""Values across torchkeel.rpc, which knows this package only by its entry point."""

import contextlib
import functools
import io
import re
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from integration_tests.harness import run_ranks, start_command
from torchkeel import rpc
from torchkeel.debuginfo import (
    INFERENCE_CONTEXT,
    InferenceContext,
    Key,
    _machine,
    current,
    export,
    install,
    record,
    scope,
    status,
)

ENV = {"TORCHKEEL_RPC_KEY": "a key that only these tests use, long enough"}
SERVICE = Path(__file__).parents[2] / "docs/examples/debuginfo/service.py"


def on_first_of_three(work, prepare=lambda rank: contextlib.nullcontext()):
    def body(rank):
        options = rpc.RpcBackendOptions(init_method=rank.init_method())
        with prepare(rank):
            rpc.init_rpc(f"w{rank.index}", None, rank.index, 3, options)
            try:
                return work() if rank.index == 0 else None
            finally:
                rpc.shutdown()

    return run_ranks(body, 3, process_group=False, env=ENV)[0]


def seen():
    return dict(current())


def relay(function):
    with scope(hop=1):
        return rpc.rpc_sync("w2", function)


@rpc.functions.async_execution
def relay_later():
    return rpc.rpc_async("w2", seen).then(lambda done: (done.wait(), seen()))


def test_every_kind_of_call_sees_the_callers_values():
    def work():
        with scope(request="a"):
            found = [
                rpc.rpc_sync("w1", seen),
                rpc.rpc_async("w1", seen).wait(),
                rpc.remote("w1", seen).to_here(),
                rpc.rpc_sync("w0", seen),
                *rpc.rpc_sync("w1", relay_later),
            ]
            nested = rpc.rpc_sync("w1", relay, (seen,))
        return found, nested, rpc.rpc_sync("w1", relay, (seen,))

    found, nested, afterwards = on_first_of_three(work, lambda rank: install())
    assert found == [{"request": "a"}] * 6
    assert (nested, afterwards) == ({"request": "a", "hop": 1}, {"hop": 1})


@pytest.mark.parametrize("installed", [False, True])
def test_concurrent_requests_never_see_each_other(installed):
    def request(number):
        with scope(request=number) if number % 3 else contextlib.nullcontext():
            future = rpc.rpc_async("w1", relay, (seen,))
            return {rpc.rpc_sync("w1", relay, (seen,)).get("request"), future.wait().get("request")}

    def work():
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(request, range(300)))

    found = on_first_of_three(work, lambda _: install() if installed else contextlib.nullcontext())
    assert found == [{number if number % 3 else None} for number in range(300)]


def test_a_deadline_keeps_its_meaning_between_hosts_whose_clocks_differ():
    def prepare(rank):
        real, skew = time.monotonic, [0, 86400, 3600][rank.index]
        time.monotonic = lambda: real() + skew
        _machine.identity = lambda namespace: f"host {rank.index}"
        return contextlib.nullcontext()

    def work():
        with INFERENCE_CONTEXT.scope(InferenceContext("r", deadline=time.monotonic() + 100)):
            return rpc.rpc_sync("w1", relay, (lambda: INFERENCE_CONTEXT.get().remaining(),))

    assert 50 < on_first_of_three(work, prepare) < 100


def test_a_secret_stays_secret_on_workers_that_never_declared_it(tmp_path):
    def leak():
        files = b"".join(file.read_bytes() for file in tmp_path.glob("[!.]*"))
        return current()["rpc.token"], export(), b"hunter2" in files, b"rpc.token" in files

    def work():
        with Key("rpc.token", str, secret=True).scope("hunter2"):
            with pytest.raises(ZeroDivisionError) as caught:
                rpc.rpc_sync("w1", relay, (lambda: 1 / 0,))
            return rpc.rpc_sync("w1", relay, (leak,)), f"{caught.value} {caught.value.__notes__}"

    found, error = on_first_of_three(work, lambda rank: record(tmp_path))
    assert found == ("hunter2", {"rpc.token": "<secret>", "hop": 1}, False, True)
    assert "rpc.token=<secret> hop=1" in error
    assert "hunter2" not in error


def test_the_example_service_answers_in_time_or_gives_up():
    def body(rank):
        options = rpc.RpcBackendOptions(init_method=rank.init_method())  # In place of torchrun's.
        rpc.init_rpc = functools.partial(rpc.init_rpc, rpc_backend_options=options)
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
            runpy.run_path(str(SERVICE), run_name="__main__")
        return text.getvalue()

    output = "".join(run_ranks(body, 3, process_group=False, env=ENV))
    assert re.findall(r"^r\d: .*", output, re.M) == [
        f"r{n}: past its deadline" if n % 3 == 2 else f"r{n}: {n + 5}" for n in range(9)
    ]
    logged = re.findall(r"^decoder: decoded 5 tokens .*?request_id=r(\d)", output, re.M)
    assert sorted(logged) == list("013467")


CALLER = """
import os, sys, time
from torchkeel import debuginfo, rpc

debuginfo.record(sys.argv[1])
rank = int(os.environ["RANK"])
rpc.init_rpc(f"w{rank}", None, rank, 2, rpc.RpcBackendOptions(init_method=f"file://{sys.argv[2]}"))
if rank == 0:
    rpc.rpc_sync("w1", *{"lost": (os._exit, [9]), "slow": (time.sleep, [60], {}, 0.2)}[sys.argv[3]])
time.sleep(60)
"""


@pytest.mark.parametrize(("callee", "error"), [("lost", "PeerLost"), ("slow", "RpcTimeout")])
def test_a_caller_that_fails_for_want_of_its_callee_is_not_named(tmp_path, callee, error):
    """The callee's record is in another folder, as on a node that has vanished."""

    def start(rank):
        argv = [sys.executable, "-c", CALLER, tmp_path / str(rank), tmp_path / "store", callee]
        return start_command(argv, env={**ENV, "RANK": str(rank), "WORLD_SIZE": "2"})

    with start(0) as caller, start(1):
        assert error in caller.wait(check=False).stderr
    report = status(tmp_path / "0")
    assert (report.verdict, list(report.suspects)) == ("failed", [])
