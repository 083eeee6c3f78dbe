"""The rules that keep the packages separately installable."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from integration_tests.harness import run_command

PACKAGES = sorted((Path(__file__).parents[1] / "packages").iterdir())
each_package = pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


@each_package
def test_a_package_is_one_typed_portion_of_the_namespace(folder):
    assert [path.name for path in (folder / "src/torchkeel").iterdir()] == [folder.name]
    assert (folder / "src/torchkeel" / folder.name / "py.typed").exists()
    assert project(folder)["name"] == f"torchkeel-{folder.name}"


@each_package
def test_no_package_requires_a_sibling(folder):
    # The names are not on PyPI, so pip would fetch a stranger's package.
    extras = project(folder).get("optional-dependencies", {}).values()
    required = project(folder)["dependencies"] + [name for extra in extras for name in extra]
    assert [name for name in required if "torchkeel" in name.lower()] == []


@pytest.mark.parametrize("name", [f.name for f in PACKAGES if "scripts" in project(f)])
@pytest.mark.parametrize("as_module", [False, True])
def test_help_answers_without_importing_torch(name, as_module):
    script = Path(sys.executable).with_name(f"torchkeel-{name}")
    argv = [sys.executable, "-m", f"torchkeel.{name}"] if as_module else [script]
    done = run_command([*argv, "--help"], env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Usage" in done.stdout
    assert re.search(r"\| +typer$", done.stderr, re.M)
    assert not re.search(r"\| +torch$", done.stderr, re.M)
