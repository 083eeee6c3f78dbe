"""Describe the exception that ends a process, and whose fault it is."""

import re
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from torchkeel.debuginfo._core.frame import Frame
from torchkeel.debuginfo._core.rank import rank
from torchkeel.debuginfo._core.secrets import hide
from torchkeel.debuginfo._record import exits, waits

_TIMEOUT = re.compile(r"timed out|timeout|failed to pass monitoredBarrier", re.I)
_PEER_LOST = re.compile(
    r"connection (closed|reset|refused)|broken pipe|socket \w* ?closed|failed to recv"
    r"|remote process exited|communicator was aborted",
    re.I,
)
_BACKEND = re.compile(r"gloo|nccl|caused pair closure", re.I)
_RPC_ERRORS = {"PeerLostError": "peer_lost", "RpcTimeoutError": "timeout"}
"""Those of `torchkeel.rpc`, by name, since it may not be installed."""


@dataclass(frozen=True, slots=True)
class Failure:
    error: BaseException
    cause: str
    """`own`; or `timeout`, `peer_lost` or `interrupt`, which are not this rank's doing."""
    stack: list[waits.Place]
    wait: dict[str, Any] | None


def failure_of(error: BaseException | None) -> Failure | None:
    """None for a clean exit."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    if not chain or (isinstance(chain[0], SystemExit) and chain[0].code in (None, 0)):
        return None
    chain = [e for e in chain if not isinstance(e, SystemExit)] or chain
    chain = [chain[0], *(e for e in chain[1:] if not _was_caught_by_rpc(e))]
    # A barrier in a `finally` fails because of the first error; a wrapper only repeats it.
    first = _classify(chain[-1])
    if first.cause != "own":
        return first
    return next(f for f in map(_classify, chain) if f.cause == "own")


def _was_caught_by_rpc(error: BaseException) -> bool:
    """Such as a socket's error, which the RPC error after it explains."""
    return any(place.module.startswith("torchkeel.rpc") for place in stack_of(error)[:1])


def stack_of(error: BaseException) -> list[waits.Place]:
    stack = []
    traceback = error.__traceback__
    while traceback is not None:
        stack.append(waits.Place(traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    if stack and stack[-1].module == exits.__name__:  # Its wrapper of `sys.exit`.
        stack.pop()
    return stack


def _classify(error: BaseException) -> Failure:
    stack = stack_of(error)
    wait = waits.wait_of(stack)
    if isinstance(error, KeyboardInterrupt):
        return Failure(error, "interrupt", stack, wait)
    if type(error).__name__ == "CheckpointException" and rank() not in getattr(
        error, "failures", [rank()]
    ):
        return Failure(error, "peer_lost", stack, None)  # DCP raises one rank's error on all.
    kinds = (kind for kind in type(error).__mro__ if kind.__module__.startswith("torchkeel.rpc"))
    if cause := next(filter(None, (_RPC_ERRORS.get(kind.__name__) for kind in kinds)), None):
        wait = {"kind": "unknown", "operation": "an RPC", "group": None, "peer": None}
        return Failure(error, cause, stack, wait)
    message = _message(error)
    certain = wait is not None and wait["kind"] != "possible"
    if isinstance(error, RuntimeError) and (
        certain or isinstance(error, getattr(dist, "DistError", ())) or _BACKEND.search(message)
    ):
        for cause, pattern in (("peer_lost", _PEER_LOST), ("timeout", _TIMEOUT)):
            if pattern.search(message):
                if not certain:
                    operation = wait["operation"] if wait else "communication"
                    wait = {"kind": "unknown", "operation": operation, "group": None, "peer": None}
                return Failure(error, cause, stack, wait)
    return Failure(error, "own", stack, None)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def spell(error: BaseException, *places: Frame | None) -> str:
    """The type and message, less the secrets of those frames, which a message may quote."""
    secrets = {secret for frame in places if frame is not None for secret in frame.secrets()}
    message = hide(_message(error), secrets)
    if len(message) > 1000:  # A loader worker's error ends with the real one.
        message = f"{message[:400]}...({len(message) - 1000} characters cut)...{message[-600:]}"
    return type(error).__name__ + (f": {message}" if message else "")
