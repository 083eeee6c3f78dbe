"""The entries of tensor-parallel plans that a wrapper made `parallelize_module` skip.

A skipped entry leaves nothing on the model. Its one trace is torch's warning, which Python keeps in
order to show it only once. A filter of "ignore" or "always" keeps none, so this proves no absence.
"""

import hashlib
import re
import sys
from dataclasses import dataclass
from types import ModuleType

_WARNING = re.compile(
    r"Parallelize plan key '(.*?)' could not be resolved: .*? in module \w+\(\s+\((\w+)\): (\w+)\("
)


@dataclass(frozen=True, slots=True)
class Miss:
    path: str
    """What was left of the entry on reaching the wrapper."""
    child: str
    child_class: str
    digest: str
    """Of the whole warning, which prints the wrapper."""


def misses() -> frozenset[Miss]:
    """Those of this process so far, on whichever model."""
    if "torch.distributed.tensor.parallel.api" not in sys.modules:
        return frozenset()
    found = set()
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        # Plain attribute access would make a lazy module load.
        for key in list(object.__getattribute__(module, "__dict__").get("__warningregistry__", ())):
            if isinstance(key, tuple) and (match := _WARNING.match(str(key[0]))):
                digest = hashlib.sha256(match.string.encode(errors="replace")).hexdigest()
                found.add(Miss(match[1], match[2], match[3], digest))
    return frozenset(found)
