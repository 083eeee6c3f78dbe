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
    """Return a new app with the overrides applied. The input is not changed.

    Each layer is one set of overrides, and a later layer wins. Plain values are checked first.
    Then the lazy values are computed concurrently, once each, and the first failure cancels the
    rest. You can call this from any thread. Inside a running event loop, it blocks that loop.

    Args:
        app: What a component returned.
        *layers: Assignments, mappings, paths of files, `package(...)` and snapshots.
        timeout: Seconds for all lazy values together. None means an hour; `math.inf`, no limit.
        progress: Called with a lazy value's place and its state: "started", and later "done",
            "failed" or "cancelled". It may be called from another thread.

    Raises:
        OverrideError: With the role, the field and the layer at fault.

    Examples:
        >>> from torchx import specs
        >>> app = specs.AppDef("job", [specs.Role("train", image="base", entrypoint="true")])
        >>> new = roles.apply(app, "train.num_replicas=4", {"*": {"image": lambda: "built"}})
        >>> new.roles[0].num_replicas, new.roles[0].image
        (4, 'built')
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
    """Like `apply`, but run coroutines and tasks on the caller's event loop.

    If you cancel this call, they are cancelled too.

    Examples:
        >>> import asyncio
        >>> from torchx import specs
        >>> app = specs.AppDef("job", [specs.Role("train", image="base", entrypoint="true")])
        >>> async def build_image():
        ...     return "built"
        >>> asyncio.run(roles.apply_async(app, {"train.image": build_image})).roles[0].image
        'built'
    """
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
