"""Layers in, a new app out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torchx import specs

from torchkeel.roles._lazy import Resolution, seconds
from torchkeel.roles._overrides.layers import Layer
from torchkeel.roles._overrides.plan import Plan, discard_all


def apply(
    app: specs.AppDef,
    *layers: Layer,
    timeout: float | None = None,
    progress: Callable[[str, str], object] | None = None,
) -> specs.AppDef:
    """A new app with the layers applied, later ones over earlier ones. The input is untouched.

    Plain values are checked first. Then the lazy values that no later layer replaces resolve side
    by side, once each; the first failure cancels the rest. This works from any thread, and
    inside a running loop, which it blocks.

    Args:
        app: What a component returned.
        *layers: Assignments, mappings, paths of files, `package(...)` and snapshots.
        timeout: Seconds for all lazy values together. None means an hour; `math.inf`, no limit.
        progress: Called with a lazy value's place and its state: "started", and later "done",
            "failed" or "cancelled". It may be called from another thread.

    Raises:
        OverrideError: With the role, the field and the layer at fault.
    """
    with _planned(app, layers) as plan:
        Resolution(plan.work(), seconds(timeout), progress).run()
        return plan.build()


async def apply_async(
    app: specs.AppDef,
    *layers: Layer,
    timeout: float | None = None,
    progress: Callable[[str, str], object] | None = None,
) -> specs.AppDef:
    """`apply`, with coroutines and tasks on the running loop. Cancelling it cancels them."""
    with _planned(app, layers) as plan:
        await Resolution(plan.work(), seconds(timeout), progress).run_async()
        return plan.build()


@contextlib.contextmanager
def _planned(app: specs.AppDef, layers: Sequence[Layer]) -> Iterator[Plan]:
    try:
        plan = Plan(app, layers)
        plan.check()
        yield plan
        discard_all([edit.value for edit in plan.replaced])
    finally:
        discard_all(layers)
