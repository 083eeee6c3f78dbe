"""For users' tests: a cluster inside one process, and the conformance suite for backends."""

import torch  # noqa: F401 - first, for the reason given in the package's `__getattr__`

from torchkeel.rpc.testing._cluster import Cluster
from torchkeel.rpc.testing._conformance import CheckResult, check_backend

__all__ = ["CheckResult", "Cluster", "check_backend"]
