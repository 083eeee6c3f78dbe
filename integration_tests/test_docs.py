"""The examples run: those in docstrings, and each page's Python blocks as one script.

A fragment that cannot run alone follows a line `<!-- not run: the reason -->`.
"""

import re
import sys
from pathlib import Path

import pytest

from integration_tests.harness import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```python\b[^\n]*\n(.*?)^```$", re.M | re.S)
SCRIPTS = {
    str(page.relative_to(ROOT)): script
    for page in sorted(PAGES)
    if page.exists()
    and (script := "\n".join(code for skip, code in BLOCK.findall(page.read_text()) if not skip))
}


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(SCRIPTS[page])
    done = run_command([sys.executable, "example.py"], cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stderr


def run_the_docstrings(*arguments):
    command = [sys.executable, "-m", "integration_tests.docstrings", *arguments]
    return run_command(command, cwd=ROOT).stdout


@pytest.mark.parametrize("name", sorted(folder.name for folder in ROOT.glob("packages/*")))
def test_each_public_function_has_an_example_that_runs(name):
    assert run_the_docstrings(name).endswith("without an example:\n")


@pytest.mark.trainers
def test_the_examples_with_a_trainer_run():
    assert "0 failed" in run_the_docstrings("state", "--trainers")
