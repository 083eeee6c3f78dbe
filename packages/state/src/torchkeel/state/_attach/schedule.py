"""Keep a learning-rate schedule in step with the samples when the steps change their size.

A scheduler counts ticks. We save how many samples a tick stood for, and after a resize place the
scheduler by the samples. Most schedulers restore their length from the checkpoint, in old ticks. A
`LambdaLR` does not save its function, which the script may have built anew for the new steps. A
few saved values of it show whether that happened.
"""

from dataclasses import asdict, dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from torchkeel.state._attach.feed import Feed
from torchkeel.state._attach.position import Position
from torchkeel.state._errors import StateError


@dataclass(frozen=True, slots=True)
class Ticks:
    per_epoch: int | None
    samples_each: float
    per_step: int = 1

    def at(self, position: Position) -> float:
        if self.per_epoch is None:
            return position.total / self.samples_each
        within = min(position.samples / self.samples_each, self.per_epoch)
        return position.epoch * self.per_epoch + within


class Paced:
    """Passes for the scheduler, and moves it to where the samples are whenever it is stepped."""

    def __init__(self, scheduler: Any, ticks: Ticks, clock: float, feed: Feed) -> None:
        vars(self).update(paced=scheduler, ticks=ticks, clock=clock, feed=feed)
        vars(self)["_last"] = feed.delivered

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["paced"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.paced, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.paced)

    def step(self) -> None:
        before, now = self._last, self.feed.delivered
        passed = self.ticks.at(now) - self.ticks.at(before)
        if passed < 0:  # The script has begun the same epoch again.
            passed = (now.total - before.total) / self.ticks.samples_each
        vars(self).update(clock=self.clock + passed, _last=now)
        _place(self.paced, self.clock)


def unwrapped(scheduler: Any) -> Any:
    return scheduler.paced if type(scheduler) is Paced else scheduler


def _place(scheduler: Any, clock: float) -> None:
    tick = round(clock)
    if isinstance(scheduler, LambdaLR):
        between = abs(clock - tick) > 1e-6 and _value(scheduler, clock) is not None
        scheduler.last_epoch = (clock if between else tick) - 1  # type: ignore[assignment]
        scheduler.step()
        scheduler.last_epoch = tick
    while scheduler.last_epoch < min(tick, getattr(scheduler, "total_steps", tick)):
        scheduler.step()


def _value(scheduler: Any, tick: float) -> float | None:
    try:
        return float(scheduler.lr_lambdas[0](tick))
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
        return None  # The function has no value past its end, or between whole steps.


def is_deepspeeds(scheduler: Any) -> bool:
    """DeepSpeed's engine steps it, so we cannot pace it."""
    kind = type(scheduler)
    return kind.__name__ == "DeepSpeedSchedulerWrapper" or kind.__module__.startswith("deepspeed.")


def record(scheduler: Any, ticks: Ticks) -> dict[str, Any] | None:
    if is_deepspeeds(scheduler):
        return {"ticks": asdict(ticks), "clock": 0.0, "values": []}
    paced, scheduler = scheduler, unwrapped(scheduler)
    if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "last_epoch"):
        return None
    clock = scheduler.last_epoch
    if type(paced) is Paced:
        ticks, clock = paced.ticks, paced.clock
    points = []
    if isinstance(scheduler, LambdaLR):
        points = [round(clock * factor) + 1 for factor in (0.5, 1, 2, 4, 16, 64)]
    values = [[point, _value(scheduler, point)] for point in points]
    return {"ticks": asdict(ticks), "clock": float(clock), "values": values}


def stock_record(scheduler: Any, ticks: Ticks) -> dict[str, Any] | None:
    """For a restored scheduler from before `attach`. Its rate is the one known value."""
    saved = record(scheduler, ticks)
    if saved and isinstance(scheduler, LambdaLR) and scheduler.base_lrs[0]:
        factor = scheduler.get_last_lr()[0] / scheduler.base_lrs[0]
        saved["values"] = [[scheduler.last_epoch, factor]]
    return saved


def _require_same_global_batch(old: Ticks, now: Ticks) -> None:
    before, after = (round(each.samples_each * each.per_step) for each in (old, now))
    if before != after:
        raise StateError(
            f"the global batch has changed from {before} to {after}, and a scheduler that "
            "DeepSpeed steps cannot follow the samples",
            "keep the global batch, by changing the batch size or the gradient accumulation",
        )


def followed(
    scheduler: Any, saved: dict[str, Any] | None, now: Ticks, feed: Feed, rebuilt: bool = True
) -> Any:
    """The restored scheduler, or a `Paced` one. `rebuilt` is false if we set its length."""
    scheduler = unwrapped(scheduler)
    if saved and is_deepspeeds(scheduler):
        _require_same_global_batch(Ticks(**saved["ticks"]), now)
        return scheduler
    if saved is None or not hasattr(scheduler, "last_epoch"):
        return scheduler
    old, clock = Ticks(**saved["ticks"]), saved["clock"]
    # One that is stepped once an epoch has counted far fewer ticks.
    if old == now or not clock or clock < 0.75 * old.at(feed.delivered):
        return scheduler

    def misfit(scale: float) -> float:
        pairs = [(value, _value(scheduler, round(at * scale))) for at, value in saved["values"]]
        return sum(abs(a - b) for a, b in pairs if a is not None and b is not None)

    if not (rebuilt and isinstance(scheduler, LambdaLR) and misfit(1) > 1e-9):
        return Paced(scheduler, old, clock, feed)
    by_samples = old.samples_each / now.samples_each
    if old.per_epoch and now.per_epoch:
        by_samples = now.per_epoch / old.per_epoch
    # Accelerate ticks once for each rank, so a length in steps is multiplied by their number.
    by_steps = now.per_step / old.per_step
    if by_steps != 1 and misfit(by_steps) < misfit(by_samples):
        _place(scheduler, round(clock * by_steps))
        return scheduler
    _place(scheduler, clock * by_samples)
    return Paced(scheduler, now, clock * by_samples, feed)
