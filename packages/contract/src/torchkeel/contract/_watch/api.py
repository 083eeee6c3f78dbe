"""`watch`: the check of `torchkeel-contract run`, from Python."""

import atexit
import itertools
import os
import sys
import time
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Self

from torch import nn
from torch.optim import Optimizer

from torchkeel.contract import _options
from torchkeel.contract._audit.optimizers import several
from torchkeel.contract._errors import ContractError
from torchkeel.contract._report import Code, Report
from torchkeel.contract._tree import stages
from torchkeel.contract._watch import session
from torchkeel.contract._watch.exchange import group_peers

_IMPORTED = time.time()
_numbers = itertools.count()


class Watch:
    """A running or finished `watch`. As a context manager, it closes at the end of the block."""

    def __init__(self, running: session.Session) -> None:
        self._session = running
        atexit.register(self._at_exit)

    @property
    def done(self) -> bool:
        """Whether the last watched step is over, or the watch was closed."""
        return not self._session.is_watching

    @property
    def report(self) -> Report:
        """The job's report, the same on every rank. Raises a `ContractError` until it is `done`."""
        if not self.done:
            raise ContractError("watch: there is no report yet; take more steps, or call close()")
        return self.close()

    def close(self) -> Report:
        """End the watch now, and report on the steps so far. Call it on every rank, or on none."""
        return self._close(session.PATIENCE)

    def _close(self, patience: float) -> Report:
        atexit.unregister(self._at_exit)
        self._session.close(patience)
        self._session.peers = None
        if verdict := self._session.verdict:
            return verdict.report
        own = self._session.own.report if self._session.own else Report((), ())
        return Report(own.findings, (*own.unchecked, "the other ranks: rank 0 sent no verdict"))

    def _at_exit(self) -> None:
        failed = hasattr(sys, "last_value")
        self._close(session.PATIENCE_AFTER_FAILURE if failed else session.SHORT_PATIENCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(session.PATIENCE_AFTER_FAILURE if kind else session.PATIENCE)


def watch(
    model: nn.Module | Sequence[nn.Module] | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    steps: int = 6,
    ignore: Iterable[Code] = (),
    json: str | os.PathLike[str] | None = None,
) -> Watch:
    """Check the next optimizer steps for silent mis-training. Call it on every rank.

    After the last of them, rank 0 prints one report to stderr, and every hook is gone. Training is
    not changed, and a finding raises nothing; for that, use `.report.raise_if_any()`.

    Args:
        model: One model or several. By default they are found at the first step. If you call
            `watch()` before you build the model, it also sees which tensors `to_empty` leaves
            uninitialized, and which parameters FSDP is told to ignore.
        optimizer: One optimizer or several. By default, all that step.
        steps: How many steps to watch.
        ignore: The codes of findings that are intended.
        json: A file for the report.

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> watch = contract.watch(model, optimizer, steps=2)
        >>> for _ in range(2):
        ...     model(torch.randn(8, 4)).sum().backward()
        ...     optimizer.step()  # with no zero_grad
        >>> [finding.code for finding in watch.report.findings]
        ['gradients-not-cleared']
    """
    options = _options.parse(steps, json, ignore, "watch")
    models = [] if model is None else list(stages(model, "watch").values())
    optimizers = [] if optimizer is None else several(optimizer, "watch")
    name = f"watch/{next(_numbers)}"

    def publish(verdict: _options.Verdict) -> None:
        verdict.show()
        verdict.write(options.json)

    return Watch(
        session.Session(
            options, (models, optimizers), lambda: group_peers(name, _IMPORTED), publish
        )
    )
