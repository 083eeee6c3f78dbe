"""Values for logs, spans and C++."""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from torchkeel.debuginfo._core import scope_stack
from torchkeel.debuginfo._core.secrets import hide
from torchkeel.debuginfo._core.values import Shown, shown
from torchkeel.debuginfo._errors import DebugInfoError
from torchkeel.debuginfo._text import pairs, printable, without_markup
from torchkeel.debuginfo._torch import never_compiled

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor


@never_compiled
def export() -> dict[str, str | int | float | bool | None]:
    """The present values, fit to be written anywhere.

    Secrets are `<secret>`, objects are short text, long text is cut, and control characters are
    spelled out. An `InferenceContext` gives one entry for each field that is set.
    """
    return _printable((scope_stack.top() or scope_stack.NOTHING).shown())


def _printable(values: dict[str, Shown]) -> dict[str, Shown]:
    return {printable(n): printable(v) if isinstance(v, str) else v for n, v in values.items()}


class LogFilter(logging.Filter):
    """Adds the present values to each log record, and lets all records pass.

    `%(debuginfo)s` in a format gives `step=3 phase=forward`. `record.debuginfo_values` is the
    result of `export()`, for structured logs. Add the filter to a handler; with a queue, to the
    `QueueHandler`, which runs on the thread that logs. A message that quotes a present secret
    gets `<secret>` in its place.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        """Annotate the record, unless another `LogFilter` has."""
        if not hasattr(record, "debuginfo_values"):
            frame = scope_stack.top() or scope_stack.NOTHING
            secrets = frame.secrets()
            values = shown(frame.values, secrets)
            record.debuginfo = without_markup(pairs(values))
            record.debuginfo_values = _printable(values)
            with contextlib.suppress(Exception):  # The handler reports a message that is broken.
                if secrets and (hidden := hide(text := record.getMessage(), secrets)) != text:
                    record.msg, record.args = hidden, ()
        return True


def span_processor(prefix: str = "debuginfo.") -> "SpanProcessor":
    """An OpenTelemetry span processor that gives each span the values present at its start.

    Pass it to `TracerProvider.add_span_processor`. It needs the `opentelemetry` extra.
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
    """The folder to give a C++ compiler, for `#include <torchkeel/debuginfo.h>`."""
    return Path(__file__).with_name("include")
