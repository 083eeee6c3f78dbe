"""Close the ways by which a packaged job's command would still run live code.

The job's import hook is loaded by way of PYTHONPATH, and absolute paths are redirected only in the
role's own values. A command can be edited, but a shipped shell script cannot, so that is refused.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from torchx import specs

from torchkeel.roles._errors import Invalid
from torchkeel.roles._launch.command import Command
from torchkeel.roles._launch.scripts import scripts
from torchkeel.roles._launch.shell import Word, commands, splice
from torchkeel.roles._snapshots.contents import Contents, Snapshot

_SETS = "PYTHONPATH="
_BEFORE_PROGRAM = re.compile(
    r"\w+=.*|-.*|(.*/)?env|export|declare|exec|time|nohup|srun|then|else|do|\{", re.DOTALL
)
_CLEARS = re.compile(
    r"(^| |/)(unset( \w+| -v)* PYTHONPATH|env( -\S+( \w+)?)* "
    r"(-i|-|--ignore-environment|(-u ?|--unset[ =])PYTHONPATH))( |$)"
)
_WHY = "by which a job finds its packaged code"
_FROZEN = (".py", ".sh", ".yaml", ".yml", ".toml")
_LONGEST_SCRIPT = 1 << 20


def keeping_hook(command: list[str], hook: Path) -> list[str]:
    """The command with the hook's folder at the head of each PYTHONPATH that it sets."""
    if not any(_SETS in word for word in command):
        return command

    def changes(script: str) -> list[tuple[int, int, str]]:
        head = _SETS + shlex.quote(f"{hook}{os.pathsep}")
        return [
            (word.start, word.end, head + word.raw.replace(_SETS, "", 1))
            for words in commands(script) or ()
            for word in _assignments(words)
        ]

    line = shlex.join(command)
    program, *args = shlex.split(splice(line, changes(line)))
    edited = Command(program, tuple(args))
    if edited.in_shell:
        edited = edited.spliced(changes(edited.script))
    return [edited.entrypoint, *edited.args]


def _assignments(words: list[Word]) -> Iterator[Word]:
    """Those of PYTHONPATH. After the program's name, such a word is only an argument."""
    for word in words:
        if not _BEFORE_PROGRAM.fullmatch(word.text):
            return
        if word.text.startswith(_SETS):
            yield word


def check_frozen(command: Command, snapshot: Snapshot) -> None:
    contents = snapshot._contents
    for script in scripts(command):
        if not script.is_module:
            _check_outside(script.name, contents)
    outer = shlex.join((command.entrypoint, *command.args))
    waiting, seen = [("", outer), ("", command.script)], set[str]()
    while waiting:
        file, text = waiting.pop()
        whole = commands(text)
        # Past syntax that we cannot read, such as a here-document, each line is still checked.
        lines = whole or [words for line in text.splitlines() for words in commands(line) or ()]
        for words in lines:
            _check_hook(file or "the command", words, editable=bool(whole and not file))
            if file:
                _check_paths(file, words, contents)
            for name in {_shipped(word.text, file, contents) for word in words} - seen:
                seen.add(name)
                if name.endswith(".sh"):
                    with (snapshot.path / name).open(errors="replace") as reader:
                        waiting.append((name, reader.read(_LONGEST_SCRIPT)))


def _shipped(word: str, beside: str, contents: Contents) -> str:
    """The shipped shell script that the word names, if any."""
    if not word.endswith(".sh"):
        return ""
    word = word.removeprefix(f"{specs.macros.img_root}/")
    sibling = Path(beside).parent / Path(word).name  # as in "$(dirname "$0")/env.sh"
    names = (contents.inside(word), os.path.normpath(word), str(sibling) if "$" in word else None)
    return next((name for name in names if name and name in contents.files), "")


def _check_hook(place: str, words: list[Word], *, editable: bool) -> None:
    line = " ".join(word.raw for word in words)
    if words[0].text != "echo" and _CLEARS.search(line):
        raise Invalid(f"{place} unsets PYTHONPATH, {_WHY}; leave that variable set")
    for word in () if editable else _assignments(words):
        if not re.search(r"\$\{?PYTHONPATH\b", word.raw):
            raise Invalid(
                f"{place} replaces PYTHONPATH, {_WHY}; write {word.raw}:$PYTHONPATH there"
            )
    if any(script.ignores_pythonpath for script in scripts(Command("sh", ("-c", line)))):
        raise Invalid(
            f"{place}: python -I and -E ignore PYTHONPATH, {_WHY}; leave the option out, or use -s"
        )


def _check_paths(file: str, words: list[Word], contents: Contents) -> None:
    for word in words if words[0].text != "echo" else ():
        path = word.text.rpartition("=")[2]
        inside = contents.inside(path)
        if inside is None:
            continue
        if words[0].text in ("cd", "pushd"):
            top = "" if inside == "." else f"{inside}/"
            is_live = any(f.startswith(top) and f.endswith(_FROZEN) for f in contents.files)
        else:
            is_live = inside in contents.files and inside.endswith(_FROZEN)
        if is_live:
            raise Invalid(
                f"{file} names {path}, which is live, and not the job's copy; "
                f"the job starts in its copy, so write {inside} there"
            )


def _check_outside(name: str, contents: Contents) -> None:
    """The user's own script, unlike one of the site or of an environment, is bound to be edited."""
    if not (name.startswith("/") and name.endswith((".py", ".sh"))) or contents.inside(name):
        return
    path = Path(os.path.realpath(name))
    homes = (sys.prefix, sys.base_prefix, *filter(os.path.isabs, contents.links.values()))
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    if installed or any(path.is_relative_to(home) for home in homes):
        return
    if os.access(path, os.W_OK):
        raise Invalid(
            f"{name} is not in the package of {contents.origin.source}, so later edits would reach "
            "the job; move it into the package, or put a link to it there and pass that to --link"
        )
