"""Describe the model, exchange it with the other ranks, and judge."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from torchkeel.contract._agree import describe
from torchkeel.contract._agree.store_exchange import LINGER, Exchange, Verdict, on_ranks
from torchkeel.contract._errors import ContractError, listed
from torchkeel.contract._inventory import take_inventory
from torchkeel.contract._upstream import Unreadable
from torchkeel.contract._upstream.store import store_of

_PLACE = "assert_ranks_agree"


def assert_ranks_agree(
    model: nn.Module | Sequence[nn.Module],
    *,
    group: dist.ProcessGroup | None = None,
    timeout: float = 120.0,
    values: bool = False,
) -> None:
    """Raise the same `ContractError` on every rank if their models differ.

    It compares names, order, shapes, dtypes, ties, `requires_grad`, sharding, transforms, and the
    settings of FSDP and DDP. It uses the group's store, never a collective.

    Args:
        model: The outermost module, or this rank's pipeline stages.
        group: The ranks that should have the same model. By default, all.
        timeout: Seconds to wait for the others. Those that have not come are named.
        values: Also compare the bits of each parameter, between ranks that hold the same shard.

    Examples:
        Call it on every rank. In a job of one process there is nothing to compare.

        >>> model = torch.nn.Linear(4, 4)
        >>> contract.assert_ranks_agree(model, values=True)
        >>> contract.assert_ranks_agree(model.state_dict())
        Traceback (most recent call last):
        torchkeel.contract._errors.ContractError: assert_ranks_agree: expected an nn.Module ...
    """
    seconds: object = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ContractError(f"{_PLACE}: expected timeout to be seconds above 0, found {timeout!r}")
    if not dist.is_initialized():
        if (world := os.environ.get("WORLD_SIZE", "1")) != "1" or group is not None:
            raise ContractError(
                f"{_PLACE}: expected a process group (WORLD_SIZE is {world}), found none; "
                "call init_process_group first"
            )
        take_inventory(model, _PLACE)
        return
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        outside = group == dist.GroupMember.NON_GROUP_MEMBER
        raise ContractError(
            f"{_PLACE}: expected a process group that includes this rank, found "
            f"{'one without it' if outside else type(group).__name__}; pass this rank's own, such "
            "as mesh.get_group(name)"
        )
    try:
        store = store_of(group)
    except (Unreadable, KeyError) as error:
        raise ContractError(f"{_PLACE}: found no store for this group: {error}") from error
    exchange = Exchange(
        store, dist.get_rank(), sorted(dist.get_process_group_ranks(group)), seconds
    )
    failure = None
    try:
        inventory = take_inventory(model, "model")
        parts = ["", describe.structure(inventory), describe.values(inventory) if values else None]
    except Exception as error:  # The other ranks must hear of it, rather than wait.
        failure, parts = error, [str(error) or repr(error), None, None]
    verdict = _bounded(lambda: exchange.run(parts, _judge), seconds + 4 * LINGER)
    if verdict.message:
        raise ContractError(f"{_PLACE}: {verdict.message}", verdict.names) from failure


def _bounded(call: Callable[[], Verdict], seconds: float) -> Verdict:
    """A store whose host is frozen blocks a call for the store's own, much longer, timeout."""
    outcome: Future[Verdict] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=_PLACE, daemon=True).start()
    try:
        return outcome.result(min(seconds, threading.TIMEOUT_MAX))
    except (TimeoutError, RuntimeError) as error:
        cause = str(error).partition("\n")[0] or f"no answer in {seconds:g} s"
        raise ContractError(
            f"{_PLACE}: lost the store ({cause}); look at its host, which is rank 0 or the launcher"
        ) from error


def structural_difference(structures: dict[int, describe.Structure]) -> tuple[str, str] | None:
    """The name at which the ranks first differ, and how. Equal structures should be one object."""
    alike = defaultdict(list)
    for rank, structure in structures.items():
        alike[id(structure)].append(rank)
    # The most common model is the reference, so that the odd ranks are the ones named.
    usual, *odd = sorted(alike.values(), key=len, reverse=True)
    for ranks in odd:
        if found := describe.first_difference(structures[usual[0]], structures[ranks[0]]):
            name, what, ours, theirs = found
            return name, (
                f"the ranks differ in {what}: {listed([ours])} on {on_ranks(usual)}, "
                f"{listed([theirs])} on {on_ranks(ranks)}"
            )
    return None


def _judge(reports: dict[int, list[Any]]) -> Verdict:
    for rank, (error, _, _) in reports.items():
        if error:
            return Verdict(f"rank {rank}: {error}")
    if found := structural_difference({rank: report[1] for rank, report in reports.items()}):
        name, difference = found
        return Verdict(
            f"{difference}; build the same model on each, or pass the group of ranks that share it",
            [name],
        )
    if without := [rank for rank, report in reports.items() if report[2] is None]:
        if len(without) < len(reports):
            return Verdict(f"values=True is missing on {on_ranks(without)}; pass it on all or none")
        return Verdict()
    return _judge_values({rank: report[2] for rank, report in reports.items()})


def _judge_values(reports: dict[int, describe.Values]) -> Verdict:
    drifted: dict[str, list[list[int]]] = {}
    for name in next(iter(reports.values())):
        shards: dict[str, dict[str, list[int]]] = {}
        for rank, report in reports.items():
            if name in report:
                shard, digest = report[name]
                shards.setdefault(shard, {}).setdefault(digest, []).append(rank)
        for copies in shards.values():
            if len(copies) > 1:
                drifted.setdefault(name, sorted(copies.values(), key=len, reverse=True))
    if not drifted:
        return Verdict()
    (name, (usual, odd, *_)), *others = drifted.items()
    also = f" (as do those of {listed(other for other, _ in others)})" if others else ""
    return Verdict(
        f"the values of parameter {listed([name])} differ between {on_ranks(usual)} and "
        f"{on_ranks(odd)}{also}; they were initialized differently, or their gradients are not "
        "reduced: run audit",
        list(drifted),
    )
