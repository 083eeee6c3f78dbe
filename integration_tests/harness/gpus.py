"""`python -m integration_tests.harness.gpus N`: run the GPU tests, on at least N cards.

It writes build/gpu/tests.json, which names the cards and lists the cases that needed more of them.
A case that is skipped for any other reason counts as failed.
"""

import json
import re
import sys
from pathlib import Path

import pytest
import torch


class Outcomes:
    def __init__(self, cards: int) -> None:
        self.cards = cards
        self.by_kind: dict[str, dict[str, str]] = {"passed": {}, "failed": {}, "not_run": {}}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped:
            reason = getattr(report, "wasxfail", None)
            reason = str(report.longrepr[-1]) if reason is None else f"xfail: {reason}"
            needs = re.search(r"needs (\d+) GPUs", reason)
            too_large = needs and int(needs[1]) > self.cards
            self.by_kind["not_run" if too_large else "failed"][report.nodeid] = reason
        elif report.failed or report.when == "call":
            self.by_kind["passed"].pop(report.nodeid, None)
            self.by_kind[report.outcome][report.nodeid] = report.when

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.by_kind["failed"][report.nodeid] = "collection"


def main(wanted: int, arguments: list[str], out: Path = Path("build/gpu/tests.json")) -> int:
    out.unlink(missing_ok=True)
    wanted = max(wanted, 1)
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if len(cards) < wanted:
        print(
            f"error: {wanted} GPUs are asked for, and torch {torch.__version__} sees {len(cards)}"
        )
        return 1
    outcomes = Outcomes(len(cards))
    code = pytest.main(["-m=gpu", f"--numprocesses={len(cards)}", *arguments], [outcomes])
    kinds = outcomes.by_kind
    code = int(code) or int(bool(kinds["failed"]) or not kinds["passed"])
    summary = {"cards": cards, "torch": torch.__version__, "exit_code": code, **kinds}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(summary, indent=1))
    for case, reason in kinds["failed"].items():
        print(f"error: {case}: {reason}")
    print(f"{', '.join(f'{len(cases)} {kind}' for kind, cases in kinds.items())}; see {out}")
    return code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
