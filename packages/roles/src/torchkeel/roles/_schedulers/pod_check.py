"""Refuse a pod that overrides have left without something that it needs.

Volcano accepts such a job, and then either never starts it or runs something else.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

_APPEND = "append with += to keep what TorchX put there"


def faults(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    """What is wrong with the pod `after`, which TorchX made as `before`. Both are API JSON."""
    spec, own = after.get("spec", {}), before["spec"]["containers"][0]
    containers = spec.get("containers", [])
    if not containers:
        yield f"spec.containers is empty; {_APPEND}"
        return
    main = next((each for each in containers if each.get("name") == own["name"]), containers[0])
    if not main.get("command"):
        yield f"the role's container has lost its command; set containers.0.FIELD, or {_APPEND}"
    for field, key in (("env", "name"), ("volumeMounts", "mountPath"), ("ports", "name")):
        kept = {item.get(key) for item in main.get(field, ())}
        if lost := [item[key] for item in own.get(field, ()) if item[key] not in kept]:
            yield f"the role's container has lost the {field} {', '.join(lost)}; {_APPEND}"
    limits, requests = (main.get("resources", {}).get(key, {}) for key in ("limits", "requests"))
    granted = limits.keys() | (requests.keys() & {"cpu", "memory"})  # a device needs its limit
    if gone := sorted(own.get("resources", {}).get("limits", {}).keys() - granted, reverse=True):
        yield f"the role's container has lost its limit of {', '.join(gone)}; set its resource"
    labels = after.get("metadata", {}).get("labels", {})
    for name, value in before["metadata"]["labels"].items():
        if name.startswith("torchx.") and labels.get(name) != value:
            yield f"TorchX needs the label {name}={value}; leave it, and add others by name"
    if spec.get("restartPolicy", "Always") == "Always":
        yield "with spec.restartPolicy unset or Always, a finished job starts again; use Never"
    everyone = [*containers, *spec.get("initContainers", ())]
    volumes = spec.get("volumes", [])
    for what, items in (("containers", everyone), ("volumes", volumes)):
        for name, count in Counter(item.get("name") for item in items).items():
            if count > 1:
                yield f"{count} {what} are called {name!r}; rename one"
    for container in everyone:
        yield from _container_faults(container, {volume.get("name") for volume in volumes})
    for mode in _file_modes(volumes):
        if not 0 <= mode <= 0o777:
            yield f"expected a defaultMode or mode up to 0777, found {mode}; start octal with 0"


def _container_faults(container: dict[str, Any], volumes: set[str]) -> Iterator[str]:
    from kubernetes.utils.quantity import parse_quantity

    amount: Callable[[Any], Decimal] = parse_quantity
    name = f"container {container.get('name')!r}"
    if not container.get("image"):
        yield f"{name} has no image; give it one"
    for mount in (*container.get("volumeMounts", ()), *container.get("volumeDevices", ())):
        if mount.get("name") not in volumes:
            yield f"{name} mounts {mount.get('name')!r}, which is not in spec.volumes; {_APPEND}"
    resources = container.get("resources", {})
    for resource, asked in resources.get("requests", {}).items():
        limit = resources.get("limits", {}).get(resource, asked)
        try:
            excess = amount(asked) - amount(limit)
        except ValueError:
            yield f"{name}: expected amounts of {resource} such as 2 or 4Gi, found {asked}, {limit}"
            continue
        if excess > 0 or (excess and "/" in resource):  # a device's two amounts must be equal
            yield (
                f"{name} requests {asked} of {resource} with a limit of {limit}; "
                "set both, or the role's resource"
            )


def _file_modes(node: Any) -> Iterator[int]:
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if key in ("defaultMode", "mode") and isinstance(value, int):
            yield value
        elif isinstance(value, dict | list):
            yield from _file_modes(value)
