"""Values for logs, spans and C++."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.notes import secrets_of
from torchkeel.debuginfo._core.secrets import hide, secret_names
from torchkeel.debuginfo._core.values import Shown
from torchkeel.debuginfo._errors import DebugInfoError
from torchkeel.debuginfo._text import pairs, printable, without_markup
from torchkeel.debuginfo._torch import never_compiled

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor


@never_compiled
def export() -> dict[str, str | int | float | bool | None]:
    """Return the present values in a form that is safe to write anywhere.

    Secrets are `<secret>`, objects are short text, long text is cut, and control characters are
    spelled out. An `InferenceContext` gives one entry for each field that is set.

    Examples:
        >>> TOKEN = debuginfo.Key("token", str, secret=True)
        >>> with TOKEN.scope("hunter2"), debuginfo.scope(url="/data?t=hunter2"):
        ...     debuginfo.export()
        {'token': '<secret>', 'url': '/data?t=<secret>'}
    """
    return _printable((scope_stack.top() or scope_stack.NOTHING).shown())


def _printable(values: dict[str, Shown]) -> dict[str, Shown]:
    return {printable(n): printable(v) if isinstance(v, str) else v for n, v in values.items()}


class LogFilter(logging.Filter):
    """Adds the present values to each log record, and lets all records pass.

    `%(debuginfo)s` in a format gives `step=3 phase=forward`. `record.debuginfo_values` is the
    result of `export()`, for structured logs. Add the filter to a handler. With a queue, add it to
    the `QueueHandler`, which runs on the thread that logs.

    A secret in a message or a traceback is replaced by `<secret>`. Such a traceback is passed on
    as `exc_text`, without `exc_info`.

    Examples:
        >>> import logging, sys
        >>> handler = logging.StreamHandler(sys.stdout)
        >>> handler.addFilter(debuginfo.LogFilter())
        >>> handler.setFormatter(logging.Formatter("%(message)s [%(debuginfo)s]"))
        >>> log = logging.Logger("train")
        >>> log.addHandler(handler)
        >>> with debuginfo.scope(step=7):
        ...     log.warning("slow batch")
        slow batch [step=7]
    """

    def filter(self, record: logging.LogRecord) -> bool:
        """Annotate the record, unless another `LogFilter` has."""
        if not hasattr(record, "debuginfo_values"):
            frame = scope_stack.top() or scope_stack.NOTHING
            values = frame.shown()
            record.debuginfo = without_markup(pairs(values))
            record.debuginfo_values = _printable(values)
            with contextlib.suppress(Exception):  # The handler reports a message that is broken.
                if secret_names:
                    _hide_secrets(record, frame.secrets())
        return True


def _hide_secrets(record: logging.LogRecord, secrets: frozenset[str]) -> None:
    error = record.exc_info[1] if record.exc_info else None
    secrets = secrets | secrets_of(error) | secrets_of(sys.exception())
    if not secrets:
        return
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        if (hidden := hide(text, secrets)) != text:
            record.exc_info, record.exc_text = None, hidden
    if (hidden := hide(text := record.getMessage(), secrets)) != text:
        record.msg, record.args = hidden, ()


def span_processor(prefix: str = "debuginfo.") -> "SpanProcessor":
    """Return an OpenTelemetry span processor that gives each span the values at its start.

    It needs the `opentelemetry` extra.

    Examples:
        >>> from opentelemetry.sdk.trace import TracerProvider
        >>> provider = TracerProvider()
        >>> provider.add_span_processor(debuginfo.span_processor())
        >>> with debuginfo.scope(step=7):
        ...     dict(provider.get_tracer("train").start_span("forward").attributes)
        {'debuginfo.step': 7}
    """
    try:
        from opentelemetry.sdk.trace import Span, SpanProcessor
    except ImportError as error:
        raise DebugInfoError(
            "span_processor: expected OpenTelemetry's SDK, found none; install opentelemetry-sdk"
        ) from error

    class AddValues(SpanProcessor):
        def on_start(self, span: Span, parent_context: object = None) -> None:
            span.set_attributes({prefix + n: v for n, v in export().items() if v is not None})

    return AddValues()


def include_dir() -> Path:
    """Return the folder to give a C++ compiler, for `#include <torchkeel/debuginfo.h>`.

    Examples:
        >>> (debuginfo.include_dir() / "torchkeel" / "debuginfo.h").is_file()
        True
    """
    return Path(__file__).with_name("include")
