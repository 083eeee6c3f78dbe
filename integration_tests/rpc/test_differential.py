"""The same programs on torch's RPC and on ours, and every name that torch's modules have."""

import json
import sys
from pathlib import Path

import pytest
import torch

from integration_tests.harness import run_command
from integration_tests.rpc.helper import init, run
from torchkeel import rpc

HERE = Path(__file__).parent
NO_HANDLER = {"caught by": []}
# What torch gives, and what we give. docs/rpc-migration.md has the reason for each.
DIFFERENT = {
    "no_grad_reaches_the_callee": (True, False),
    "remote_module_runs_hooks": (1, 2),
    "a_bare_parameter_carries_its_gradient": ([[1], None], [[3], None]),
    "a_parent_lists_its_local_parameters": (NO_HANDLER, 1),
    "a_parent_sets_the_mode": (0, 1),
    "errors_keep_their_own_type": (
        [NO_HANDLER, NO_HANDLER],
        [{"caught by": ["KeyError"]}, {"caught by": ["RuntimeError"]}],
    ),
    "a_small_received_tensor_can_grow": (NO_HANDLER, 4),
    "lambdas": (NO_HANDLER, 1),
    "local_grad_through_a_call": (4, NO_HANDLER),
    "stop_iteration_in_an_rref": ({"caught by": ["StopIteration"]}, NO_HANDLER),
}
needs_torchs_rpc = pytest.mark.skipif(not hasattr(torch._C, "_rpc_init"), reason="torch has no RPC")


@pytest.mark.upstream
@needs_torchs_rpc
def test_programs_observe_what_they_do_on_torch(tmp_path):
    seen = []
    for implementation in ("torch", "torchkeel"):
        (folder := tmp_path / implementation).mkdir()
        argv = [sys.executable, HERE / "differential_programs.py", implementation, folder]
        env = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo", "TORCHKEEL_RPC_KEY": "k" * 32}
        seen.append(json.loads(run_command(argv, env=env, timeout=280).stdout))
    theirs, ours = seen
    assert "the program failed" not in json.dumps(seen)
    assert {n: (theirs[n], ours[n]) for n in theirs if theirs[n] != ours[n]} == DIFFERENT


def test_the_docs_list_every_difference():
    page = (HERE.parents[1] / "docs/rpc-migration.md").read_text()
    assert [name for name in DIFFERENT if f"`{name}`" not in page] == []


def torchs_names():
    """Each function and class that torch's RPC defines, wherever it can be reached."""
    homes = ("torch.distributed.rpc", "torch.distributed.autograd", "torch._C._distributed_rpc")
    homes += ("torch._C._distributed_autograd",)
    modules = [m for name, m in sys.modules.items() if name.startswith(homes)]
    return [
        (module, name, value)
        for module in [*modules, torch._C._distributed_rpc, torch._C._distributed_autograd]
        for name, value in vars(module).items()
        if callable(value) and str(getattr(value, "__module__", "")).startswith(homes)
    ]


def throw():
    raise ValueError("thrown")


class Scaled:
    pass


def uses_of_what_stays_torchs():
    """For each name that the patch leaves in place, whether it works on our agent."""
    api, internal = torch.distributed.rpc.api, torch.distributed.rpc.internal
    registry, own = torch.distributed.rpc.backend_registry, rpc.RRef(1)
    failure = internal._run_function(internal.PythonUDF(throw, (), {}))
    with pytest.raises(ValueError, match=r"(?s)name=w0.*thrown"):
        internal._handle_exception(failure)
    key = internal._build_rpc_profiling_key(internal.RPCExecMode.SYNC, "f", "a", "b")
    internal._internal_rpc_pickler._register_reducer(Scaled, lambda _: (int, (7,)))
    return {
        "_require_initialized": api._require_initialized(int)() == 0,
        "_to_worker_info": api._to_worker_info(0).name == "w0",
        "_rref_typeof_on_owner": api._rref_typeof_on_owner(own) is int,
        "_rref_typeof_on_user": api._rref_typeof_on_user(own) is int,
        "AllGatherStates": api.AllGatherStates().gathered_objects == {},
        "BackendType": registry.BackendType.TENSORPIPE.name == "TENSORPIPE",
        "BackendValue": registry.BackendValue(1, 2) == (1, 2),
        "backend_registered": registry.backend_registered("TENSORPIPE"),
        "_to_device": torch.distributed.rpc.options._to_device("cuda:1").index == 1,
        "_InternalRPCPickler": rpc.rpc_sync(0, abs, (Scaled(),)) == 7,
        **dict.fromkeys(
            ["serialize", "deserialize"], internal.deserialize(*internal.serialize(3)) == 3
        ),
        **dict.fromkeys(["RPCExecMode", "_build_rpc_profiling_key"], key == "rpc_sync#f(a -> b)"),
        **dict.fromkeys(
            ["PythonUDF", "RemoteException", "_run_function", "_handle_exception"],
            failure.exception_type is ValueError,
        ),
    }


def uses_of_private_names():
    theirs, autograd = torch.distributed.rpc, torch.distributed.autograd
    agent, own, made = theirs._get_current_rpc_agent(), rpc.RRef(1), rpc.remote(0, int)
    with theirs.api._wait_all():
        future = theirs.rpc_async(0, int)
    assert future.done()
    agent.sync()
    agent.join()
    made._get_future().wait()
    theirs.api._barrier(["w0"])
    theirs._set_rpc_timeout(7)
    assert (theirs.get_rpc_timeout(), theirs.api._all_gather(5)) == (7, {"w0": 5})
    assert (own._get_type(), theirs.api._ALL_WORKER_NAMES) == (int, {"w0"})
    assert isinstance(agent, theirs.TensorPipeAgent)
    with autograd.context() as context_id:
        autograd._is_valid_context(context_id)
        assert autograd._retrieve_context(context_id)._context_id() == context_id
        info = theirs._get_debug_info()
    assert (info["num_autograd_contexts"], int(info["num_owner_rrefs"]) >= 2) == ("1", True)
    for refused in (
        lambda: theirs.api._use_rpc_pickler(object()).__enter__(),
        lambda: setattr(theirs.api, "_default_pickler", object()),
        lambda: setattr(theirs.internal, "_pickler", object),
    ):
        with pytest.raises(rpc.RpcError, match="custom pickler"):
            refused()


@needs_torchs_rpc
def test_every_name_of_torchs_rpc_works_or_says_that_it_is_not_supported():
    def body(rank):
        before, native = torchs_names(), torch._C._distributed_rpc
        members = {kind: list(vars(getattr(native, kind))) for kind in CLASSES}
        rpc.patch_torch()
        init(rank)
        left_alone, replaced = set(), set()
        for module, name, value in before:
            now = getattr(module, name)
            if now is value:
                left_alone.add(name)
            elif now.__name__ == "refuse" or type(now).__name__ == "Refusing":
                with pytest.raises(rpc.RpcError, match=rf"\.{name} .* not supported"):
                    now()
            else:
                assert now.__module__.startswith("torchkeel.rpc"), name
                replaced.add(name)
        assert uses_of_what_stays_torchs() == dict.fromkeys(left_alone, True)
        for kind, names in members.items():
            wanted = {name for name in names if not name.startswith(("__", "_pybind"))}
            assert wanted <= set(dir(getattr(native, kind))), kind
        uses_of_private_names()
        rpc.shutdown()
        return replaced

    assert run(body, 1)[0] >= {"rpc_sync", "PyRRef", "_wait_all", "_rref_context_get_debug_info"}


CLASSES = ("PyRRef", "RpcAgent", "TensorPipeAgent", "WorkerInfo")
