"""Runs tests from torch's wheel on our RPC: a line of stdin names one, a line of stdout answers.

Importing them takes many seconds, so this process does it once, and forks the ranks for each test.
"""

import faulthandler
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from torchkeel import rpc

PACKAGE = "torch.testing._internal.distributed"
TIMEOUT = 120


def case_class(module, name):
    from torch.testing._internal.common_utils import TestCase

    fixture = importlib.import_module(f"{PACKAGE}.rpc.tensorpipe_rpc_agent_test_fixture")
    tests = getattr(importlib.import_module(f"{PACKAGE}.{module}"), name)
    # One test sends a bound method, and so its whole instance.
    members = {"__reduce__": lambda self: (case, (module, name, self._testMethodName))}
    return type(name, (tests, fixture.TensorPipeRpcAgentTestFixture, TestCase), members)


def case(module, name, test):
    return case_class(module, name)(test)


def rank_main(names, rank, folder):
    output = os.open(folder / f"{rank}.output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.dump_traceback_later(TIMEOUT - 2)
    instance = case(*names)
    instance.rank, instance.file_name = rank, str(folder / "store")
    try:
        getattr(instance, names[2])()
    except BaseException:  # A skip counts as a failure.
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def run(names):
    """Returns None, or the ranks' output if one failed."""
    size = case(*names).world_size
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tempfile.tempdir = name
        ranks = [context.Process(target=rank_main, args=(names, i, folder)) for i in range(size)]
        for rank in ranks:
            rank.start()
        tempfile.tempdir = None
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            codes = [rank.exitcode for rank in ranks]
            if any(codes) or None not in codes:
                break
            time.sleep(0.01)
        for rank in ranks:
            rank.kill()
            rank.join()
        if codes == [0] * size:
            return None
        return "\n".join(f"{file.name}:\n{file.read_text()}" for file in folder.glob("*.output"))


if __name__ == "__main__":
    rpc.patch_torch()
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")
    for line in sys.stdin:
        print(json.dumps(run(line.split())), flush=True)
