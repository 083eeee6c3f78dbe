"""`python -m integration_tests.harness.gpus N`: run the GPU tests, on at least N cards.

It writes build/gpu/tests.json, which names the cards and lists the cases that needed more of them.
"""

import json
import sys
from pathlib import Path

import pytest
import torch


class Outcomes:
    def __init__(self) -> None:
        self.by_kind: dict[str, dict[str, str]] = {"passed": {}, "failed": {}, "not_run": {}}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped:
            self.by_kind["not_run"][report.nodeid] = str(report.longrepr[-1])
        elif report.failed or report.when == "call":
            self.by_kind[report.outcome][report.nodeid] = report.when


def main(wanted: int, arguments: list[str], out: Path = Path("build/gpu/tests.json")) -> int:
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if len(cards) < max(wanted, 1):
        print(
            f"error: {wanted} GPUs are asked for, and torch {torch.__version__} sees {len(cards)}"
        )
        return 1
    outcomes = Outcomes()
    code = pytest.main(["-m=gpu", f"--numprocesses={len(cards)}", *arguments], [outcomes])
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"cards": cards, "torch": torch.__version__, **outcomes.by_kind}))
    return int(code) or int(not outcomes.by_kind["passed"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
