"""The pytest plugin of `integration_tests.harness.gpus`: it picks the GPU cases and shares them.

Each worker collects all cases, and runs those that it claims first by making their files in a
common folder. A file holds its case's outcome, so a worker that is killed loses only one.
"""

import hashlib
import importlib.util
import json
import re
from pathlib import Path

import pytest

_MISSING = re.compile(r"(?:No module named|could not import) '(\w+)")
_ABOUT_GPUS = re.compile(r"""mark\.gpu|"cuda(:\d+)?"|def test\w*\([^)]*\branks\b""")
"""All that can be known of a file that cannot be imported."""
_LONG = ("soak", "trainers", "upstream")


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, required=True)
    parser.addoption("--cards", type=int, required=True, help="0 rehearses on the CPU")
    parser.addini("timeout", "pytest-timeout's; here the command has the deadline")


def pytest_configure(config):
    config.addinivalue_line("markers", "timeout: pytest-timeout's")
    config.addinivalue_line("markers", "rehearsed: a GPU case whose parameters now name the CPU")
    config.pluginmanager.register(Worker(config))


def _on_cpu(item: pytest.Item) -> dict[str, str]:
    """The parameters that name a GPU or its backend, each with its like on the CPU."""
    found = {}
    for name, value in getattr(getattr(item, "callspec", None), "params", {}).items():
        if type(value).__name__ in ("str", "device") and re.fullmatch(r"cuda(:\d+)?", str(value)):
            found[name] = type(value)("cpu")
        elif isinstance(value, str) and value == "nccl" and item.get_closest_marker("gpu"):
            found[name] = "gloo"
    return found


def _missing_package(text: str) -> str | None:
    names = [name for name in _MISSING.findall(text) if not importlib.util.find_spec(name)]
    return f"needs the package {names[-1]}" if names else None


class Worker:
    def __init__(self, config: pytest.Config) -> None:
        self.reports: list[pytest.TestReport] = []
        self.folder = config.getoption("outcomes")
        self.cards = config.getoption("cards")

    def file(self, case: str, suffix: str) -> Path:
        return self.folder / (hashlib.sha256(case.encode()).hexdigest() + suffix)

    def note(self, case: str, kind: str, detail: str, suffix: str = ".outcome") -> None:
        self.file(case, suffix).write_text(json.dumps([case, kind, detail]))

    def claim(self, case: str) -> bool:
        try:
            self.file(case, ".claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        try:
            report = yield
        except Exception as error:  # pytest does not catch a conftest.py that cannot be imported.
            report = pytest.CollectReport(collector.nodeid, "failed", str(error), [])
        if report.passed:
            return report
        reason = _missing_package(str(report.longrepr))
        path = collector.path
        files = path.rglob("*.py") if path.is_dir() else [path]
        if report.failed and not reason:
            self.note(report.nodeid, "failed", str(report.longrepr))
        elif reason and any(_ABOUT_GPUS.search(file.read_text()) for file in files):
            self.note(report.nodeid, "not_run", reason)
        return pytest.CollectReport(report.nodeid, "passed", None, [])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.get_closest_marker("gpu") or _on_cpu(item)]
        items.sort(key=lambda item: any(map(item.get_closest_marker, _LONG)))
        for item in items:
            if self.claim(f"listing {item.nodeid}"):
                self.note(item.nodeid, "failed", "it was not started in time", ".listed")
            if not self.cards and (swapped := _on_cpu(item)):
                item.callspec.params.update(swapped)
                item.add_marker("rehearsed")

    def pytest_runtestloop(self, session):
        for item in session.items:
            if self.claim(item.nodeid):
                self.note(item.nodeid, "failed", "it did not end in time, or its worker died")
                self.reports = []
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                self.note(item.nodeid, *self.outcome())
        return True

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def outcome(self) -> tuple[str, str]:
        for report in self.reports:
            if report.passed:
                continue
            is_skip = isinstance(report.longrepr, tuple)  # An expected failure is not.
            text = report.longrepr[-1] if is_skip else report.longreprtext
            if reason := _missing_package(text):
                return "not_run", reason
            needs = re.search(r"needs (a|\d+) GPU", text) if is_skip else None
            if needs and int(needs[1].replace("a", "1")) > self.cards:
                return "not_run", text.removeprefix("Skipped: ")
            return "failed", f"{text}\n{report.capstderr}".strip()
        return "passed", f"{sum(report.duration for report in self.reports):.1f} s"
