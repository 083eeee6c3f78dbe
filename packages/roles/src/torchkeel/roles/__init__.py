"""Override any value of a TorchX role, also asynchronously, and package code incrementally."""

from torchkeel.roles._errors import OverrideError
from torchkeel.roles._overrides.apply import apply, apply_async
from torchkeel.roles._overrides.deferred import defer
from torchkeel.roles._overrides.diff import Change, diff
from torchkeel.roles._overrides.layers import Layer, package
from torchkeel.roles._run import run, wait
from torchkeel.roles._snapshots.build import snapshot
from torchkeel.roles._snapshots.contents import Snapshot
from torchkeel.roles._snapshots.gc import Collected, gc

__all__ = [
    "Change",
    "Collected",
    "Layer",
    "OverrideError",
    "Snapshot",
    "apply",
    "apply_async",
    "defer",
    "diff",
    "gc",
    "package",
    "run",
    "snapshot",
    "wait",
]
