"""The scripts and modules that a command starts, as far as its text tells."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchkeel.roles._errors import Invalid
from torchkeel.roles._launch.command import SHELLS, Command
from torchkeel.roles._launch.shell import commands

_WRAPPER = re.compile(r"\w+=.*|env|exec|time|nohup|uv|run|poetry|pixi", re.DOTALL)
# After any other command, such as `git clone`, there may be files that we cannot know of.
_MAKES_NO_SCRIPT = {"export", "set", "unset", "source", ".", "module", "conda", "echo", "mkdir"}
_MAKES_NO_SCRIPT |= {"ulimit", "true", "nvidia-smi", "sleep"}


@dataclass(frozen=True, slots=True)
class Script:
    """A path from the working directory, or a module's name."""

    name: str
    is_module: bool = False
    ignores_pythonpath: bool = False


def scripts(command: Command) -> Iterator[Script]:
    folder = ""
    for words in commands(command.script) or ():
        texts = [word.text for word in words]
        while texts and _WRAPPER.fullmatch(texts[0]):
            del texts[0]
        if not texts or texts[0] in _MAKES_NO_SCRIPT:
            continue
        if texts[0] == "cd" and len(texts) == 2:
            folder = posixpath.join(folder, texts[1])
            continue
        if "/" in texts[0] and not texts[0].startswith("/"):  # such as .venv/bin/python
            yield Script(posixpath.join(folder, texts[0]))
        script = _of_torchrun(command) if command.from_launcher(words) else _started_by(texts)
        if script is None:
            return
        if script.is_module:
            yield script
        elif not re.search(rf">\s*{re.escape(script.name)}", command.script):
            yield replace(script, name=posixpath.join(folder, script.name))


def _of_torchrun(command: Command) -> Script | None:
    try:
        _, options, words = command.torchrun()
    except Invalid:
        return None
    names = {option.name for option in options}
    if "no_python" in names:
        return _started_by([word.text for word in words])
    return Script(words[0].text, is_module=bool(names & {"m", "module"}))


def _started_by(words: list[str]) -> Script | None:
    program, *args = words
    name = posixpath.basename(program)
    if re.fullmatch(r"python[0-9.]*", name):
        return _of_python(args)
    if name in SHELLS:
        plain = [arg for arg in args if not re.fullmatch(r"-[euxvl]+", arg)]
        return Script(plain[0]) if plain and not plain[0].startswith(("-", "+")) else None
    if name in ("accelerate", "deepspeed"):
        return next((Script(arg) for arg in args if re.fullmatch(r"[^-].*\.py", arg)), None)
    is_script = "/" in program and (name.endswith((".py", ".sh")) or not program.startswith("/"))
    return Script(program) if is_script else None


def _of_python(args: list[str]) -> Script | None:
    isolated, rest = False, iter(args)
    for arg in rest:
        if not arg.startswith("-"):
            return Script(arg, ignores_pythonpath=isolated)
        found = re.fullmatch(r"-([bBdEiIOPqRsSuvx]*)([mWX]?)(.*)", arg, re.DOTALL)
        if found is None or arg == "-" or (found[3] and not found[2]):  # -c, or an unknown option
            return None
        isolated |= bool(set(found[1]) & set("EI"))
        value = found[3] or (next(rest, "") if found[2] else "")
        if found[2] == "m":
            return Script(value, is_module=True, ignores_pythonpath=isolated)
    return None
