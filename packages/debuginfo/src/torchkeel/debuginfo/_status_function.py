"""`status`, for Python."""

import os
from pathlib import Path

from torchkeel.debuginfo._errors import WrongTypeError
from torchkeel.debuginfo._record.process import process
from torchkeel.debuginfo._status.report import STALLED_AFTER, Report, read


def status(
    folder: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    stalled_after: float = STALLED_AFTER,
    attempt: int | None = None,
) -> Report:
    """Judge the job that keeps its records in a folder, as `torchkeel-debuginfo status` does.

    It raises `DebugInfoError` if there is no record to read. A caller that is no part of the job
    leaves no record of its own, even if it inherited `TORCHKEEL_DEBUGINFO_DIR`.

    Examples:
        >>> import contextlib
        >>> with contextlib.suppress(ValueError), debuginfo.record("records"):
        ...     raise ValueError("bad batch")
        >>> report = debuginfo.status("records")
        >>> report.verdict, report.suspects[0].reason
        ('failed', 'raised the first uncaught exception, ValueError: bad batch')
    """
    for path in (folder, *more):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise WrongTypeError(f"status: expected the path of a folder, found {path!r}")
    process.withdraw_an_onlooker()
    return read([Path(path).expanduser() for path in (folder, *more)], stalled_after, attempt)
