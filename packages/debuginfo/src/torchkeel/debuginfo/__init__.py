"""Say once which request, step or layer is running, and read it wherever that work goes.

With `TORCHKEEL_DEBUGINFO_DIR` set, importing this package starts the process's record, which
`torchkeel-debuginfo status` reads.
"""

from typing import TYPE_CHECKING

from torchkeel.debuginfo import _startup

# The command must answer without importing torch, and must not record itself.
if TYPE_CHECKING or not _startup.is_command():
    from torchkeel.debuginfo._core.inference import InferenceContext
    from torchkeel.debuginfo._core.keys import INFERENCE_CONTEXT, Key, peek, pop, push
    from torchkeel.debuginfo._core.scopes import Scope, current, scope
    from torchkeel.debuginfo._errors import DebugInfoError, NonFiniteError
    from torchkeel.debuginfo._export import LogFilter, export, include_dir, span_processor
    from torchkeel.debuginfo._handle import Handle
    from torchkeel.debuginfo._instrument.hooks import instrument
    from torchkeel.debuginfo._profiler import annotate_profiler
    from torchkeel.debuginfo._propagation.bind import bind
    from torchkeel.debuginfo._propagation.install import install
    from torchkeel.debuginfo._propagation.loader import bind_loader
    from torchkeel.debuginfo._record.process import record
    from torchkeel.debuginfo._record.process import record_if_asked as _record_if_asked
    from torchkeel.debuginfo._status.findings import Suspect
    from torchkeel.debuginfo._status.report import Report
    from torchkeel.debuginfo._status_function import status

    _record_if_asked()

__all__ = [
    "INFERENCE_CONTEXT",
    "DebugInfoError",
    "Handle",
    "InferenceContext",
    "Key",
    "LogFilter",
    "NonFiniteError",
    "Report",
    "Scope",
    "Suspect",
    "annotate_profiler",
    "bind",
    "bind_loader",
    "current",
    "export",
    "include_dir",
    "install",
    "instrument",
    "peek",
    "pop",
    "push",
    "record",
    "scope",
    "span_processor",
    "status",
]
