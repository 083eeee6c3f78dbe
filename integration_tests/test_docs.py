"""The Python blocks of each page run, in order, as one script in an empty folder.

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
