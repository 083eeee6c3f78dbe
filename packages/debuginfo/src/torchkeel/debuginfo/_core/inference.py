"""The built-in context of an inference request."""

import math
import time
from dataclasses import dataclass
from typing import Any

from torchkeel.debuginfo import _machine
from torchkeel.debuginfo._errors import BadInputError, WrongTypeError

_YEAR = 365 * 86400


@dataclass(frozen=True, slots=True)
class InferenceContext:
    """Which request an operator serves, and until when.

    Pickled, it carries the time that remains, so its deadline means the same on a host with
    another clock. The time in transit between two hosts is not counted.

    Examples:
        >>> import time
        >>> request = debuginfo.InferenceContext("r1", deadline=time.monotonic() + 60)
        >>> with debuginfo.INFERENCE_CONTEXT.scope(request):
        ...     debuginfo.INFERENCE_CONTEXT.get().expired()
        False
    """

    request_id: str
    model: str | None = None
    version: str | None = None
    deadline: float | None = None
    """A moment of `time.monotonic()`, such as `time.monotonic() + 0.5`."""

    def __post_init__(self) -> None:
        _require("request_id", self.request_id, str, "a str")
        _require("model", self.model, str | None, "a str or None")
        _require("version", self.version, str | None, "a str or None")
        _require("deadline", self.deadline, float | int | None, "a float or None")
        if self.deadline is None:
            return
        by_wall_clock = abs(self.deadline - time.time()) < _YEAR < self.deadline - time.monotonic()
        if by_wall_clock or math.isnan(self.deadline):
            raise BadInputError(
                "InferenceContext: deadline should be a moment of time.monotonic(), found "
                f"{self.deadline}; pass time.monotonic() + seconds, not time.time() + seconds"
            )

    def remaining(self) -> float:
        """Seconds until the deadline: negative after it, and infinite if there is none."""
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def expired(self) -> bool:
        """Whether the deadline has passed."""
        return self.remaining() <= 0

    def __reduce__(self) -> tuple[Any, ...]:
        fields = (self.request_id, self.model, self.version, self.deadline)
        if self.deadline is None:
            return InferenceContext, fields
        return _arrive, (*fields, self.remaining(), _machine.identity("time"), _kernel_time())


def _require(field: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise WrongTypeError(
            f"InferenceContext: {field} should be {wanted}, found {type(value).__name__}"
        )


def _kernel_time() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def _arrive(
    request_id: str,
    model: str | None,
    version: str | None,
    deadline: float,
    remaining: float,
    clock: str,
    sent: float,
) -> InferenceContext:
    same_kernel = clock == _machine.identity("time")
    # Under one kernel the time spent in queues is known, and counts.
    here = time.monotonic() + remaining - (_kernel_time() - sent if same_kernel else 0)
    # There the sum only finds the old deadline again, give or take the time to read the clocks.
    unmoved = same_kernel and abs(here - deadline) < 0.25
    return InferenceContext(request_id, model, version, deadline if unmoved else here)
