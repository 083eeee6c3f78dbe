"""Find the program that a role's arguments are meant for, behind a shell and behind torchrun."""

import functools
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Self

from torchkeel.roles._errors import Invalid
from torchkeel.roles._launch.shell import Word, commands, splice
from torchkeel.roles._values import macros

SHELLS = {"bash", "sh", "dash", "zsh", "ksh"}
_MODULES = {"torch.distributed.run", "torch.distributed.launch"}
_LAUNCHERS = ("torchrun", "torchkeel-run")
_MENTION = re.compile(
    r"(?<![\w.-])(torchrun|torchkeel-run|torch\.distributed\.(run|launch))(?![\w./-])"
)
_ONLY_MENTIONS = {"echo", "printf", "which", "type", "command", "hash", "test", "[", "ls", "grep"}
_SWITCHES = ("standalone", "module", "no_python", "run_path", "use_env", "virtual_local_rank")
_PROGRAM = re.compile(r"(.*/)?(python|pip)[0-9.]*|.*\.(py|sh)")
_POSITIONAL = re.compile(r"\$\{?[0-9@*]")
BY_HAND = "set entrypoint and args to the whole new command"


@dataclass(frozen=True, slots=True)
class Option:
    """One of torchrun's own options. `start` and `end` span its value, or all of `--a=b`."""

    name: str
    value: str
    start: int
    end: int
    prefix: str = ""


@dataclass(frozen=True)
class Command:
    """A role's command line, as a script: its shell's, or else its quoted words."""

    entrypoint: str
    args: tuple[str, ...]
    launcher: str = ""  # what an override put in the place of torchrun

    @property
    def _script_index(self) -> int | None:
        """Where `args` holds the script of `bash -c`, also behind a wrapper such as `env`."""
        words = (self.entrypoint, *self.args)
        shell = next((at for at, w in enumerate(words) if PurePosixPath(w).name in SHELLS), None)
        if shell is None:
            return None
        has_script = is_value = False
        for index, word in enumerate(self.args[shell:], shell):
            if is_value:
                is_value = False
            elif word.startswith(("-", "+")):
                has_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word))
                is_value = bool(re.fullmatch(r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--(rc|init-)file", word))
            else:
                return index if has_script else None
        return None

    @property
    def in_shell(self) -> bool:
        return self._script_index is not None

    @functools.cached_property
    def script(self) -> str:
        index = self._script_index
        return shlex.join((self.entrypoint, *self.args)) if index is None else self.args[index]

    @functools.cached_property
    def mentions_torchrun(self) -> bool:
        found = commands(self.script)
        if found is None:
            return bool(_MENTION.search(self.script))
        # A word that holds torchrun and its options is a script for yet another shell.
        return any(map(self.from_launcher, found)) or any(
            _MENTION.search(word.text) and re.search(r"\s--(nnode|nproc|standalone)", word.text)
            for words in found
            if words[0].text not in _ONLY_MENTIONS
            for word in words
        )

    def spliced(self, changes: list[tuple[int, int, str]]) -> Self:
        script, index = splice(self.script, changes), self._script_index
        if index is None:
            entrypoint, *args = shlex.split(script)
            return replace(self, entrypoint=entrypoint, args=tuple(args))
        return replace(self, args=(*self.args[:index], script, *self.args[index + 1 :]))

    def torchrun(self) -> tuple[Word, list[Option], list[Word]]:
        """The launcher's last word, its options, and the script followed by its arguments."""
        calls = list(filter(None, map(self.from_launcher, commands(self.script) or ())))
        if len(calls) != 1:
            found = f"{len(calls)} calls" if calls else "a command that cannot be edited safely"
            raise Invalid(f"expected one plain call of torchrun, found {found}; {BY_HAND}")
        launcher, *words = calls[0]
        options = []
        while words and words[0].text.startswith("-"):
            word = words.pop(0)
            flag, equals, value = word.text.partition("=")
            name = flag.lstrip("-").replace("-", "_")
            if equals:
                options.append(Option(name, value, word.start, word.end, prefix=f"{flag}="))
            elif _is_switch(flag, name) or not words or words[0].text.startswith("--"):
                options.append(Option(name, "", word.end, word.end))
            else:
                word = words.pop(0)
                options.append(Option(name, word.text, word.start, word.end))
        if not words or re.fullmatch(r'\$+\{?\w+\}?|"?\$+(@|\{\w+\[@\]\})"?', words[0].raw):
            raise Invalid(f"cannot tell where torchrun's own options end; {BY_HAND}")
        return launcher, options, words

    def arguments(self) -> list[Word] | None:
        """The program and its arguments within `script`; None where they are just `args`."""
        if self.mentions_torchrun:
            return self.torchrun()[2]
        if not self.in_shell or _POSITIONAL.search(self.script):
            return None
        found = commands(self.script)
        if found is None or len(found) != 1:
            raise Invalid(f"cannot tell which command of the shell script is meant; {BY_HAND}")
        return found[0]

    def with_arguments(self, arguments: list[str | Word]) -> Self:
        """Give the program these arguments: words that it has already, and new text."""
        program, *old = self.arguments() or []
        kept = 0
        while kept < min(len(old), len(arguments)) and old[kept] == arguments[kept]:
            kept += 1
        end = old[kept - 1].end if kept else program.end
        script = self.script
        removed = [(w.start - (script[w.start - 1] == " "), w.end, "") for w in old[kept:]]
        added = "".join(f" {self._spell(each)}" for each in arguments[kept:])
        return self.spliced([(end, end, added), *removed])

    def _spell(self, argument: str | Word) -> str:
        return (
            argument.raw if isinstance(argument, Word) else macros.for_torchx(self.quote(argument))
        )

    def quote(self, argument: str) -> str:
        """The argument as the script must hold it once TorchX has expanded its macros."""
        return shlex.quote(macros.for_torchrun(argument) if self.mentions_torchrun else argument)

    def from_launcher(self, words: list[Word]) -> list[Word]:
        """The words from the call of torchrun on, behind any wrapper; none without one."""
        texts = [word.text for word in words]
        if texts[0] in _ONLY_MENTIONS:
            return []
        for at, text in enumerate(texts):
            if text.removeprefix("-m") in _MODULES:
                return words[at:]
            if PurePosixPath(text).name in _LAUNCHERS or (text and text == self.launcher):
                # In `python main.py --launcher torchrun` it is only a value.
                is_value = any(map(_PROGRAM.fullmatch, texts[:at]))
                if not is_value or any(later.startswith("--nnode") for later in texts[at:]):
                    return words[at:]
        return []

    def with_launcher(self, name: str) -> Self:
        word = self.torchrun()[0]
        if word.text.removeprefix("-m") in _MODULES:
            raise Invalid(f"expected a call of torchrun, found the module {word.text}; {BY_HAND}")
        return replace(self.spliced([(word.start, word.end, shlex.quote(name))]), launcher=name)


def _is_switch(flag: str, name: str) -> bool:
    if not flag.startswith("--"):
        return flag == "-m" or len(flag) > 2  # `-t3` carries its value
    return len(name) > 2 and any(switch.startswith(name) for switch in _SWITCHES)
