"""One role while it is being edited, and the rules that make it whole again."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from torchx import specs

from torchkeel.roles._errors import Invalid
from torchkeel.roles._launch import torchrun
from torchkeel.roles._launch.command import Command
from torchkeel.roles._launch.shell import Word
from torchkeel.roles._overrides.deferred import copy_role, plain_class
from torchkeel.roles._overrides.schema import SETUP, TORCHRUN_FIELDS
from torchkeel.roles._schedulers.patch import Override, RequestPatch
from torchkeel.roles._values import macros
from torchkeel.roles._values.edits import ABSENT, Edit, Op, read, write
from torchkeel.roles._values.kinds import TEXT, KeyPath, ListOf, MapOf, Record, dotted
from torchkeel.roles._values.secrets import hide

_LEAST = {"num_replicas": 1, "min_replicas": 1, "max_retries": 0, "max_restarts": 0}
_DEFAULTS = {"nproc_per_node": 1, "max_restarts": 0, "launcher": "torchrun"}
_PER_NODE = ("auto", "cpu", "gpu", "xpu")


class Draft:
    """A private copy of a role.

    Where the role launches its program through a shell or torchrun, `role.args` holds that
    program's own arguments until `finish` writes them back into the command.
    """

    def __init__(self, original: specs.Role, edits: Sequence[Edit]) -> None:
        self.role = copy_role(original, plain_class(original))
        self.patch = RequestPatch.of(self.role)
        self.role.args = [str(arg) for arg in self.role.args]
        self._replicas = self.role.num_replicas
        named = [
            e.value for e in edits if e.path == ("entrypoint",) and e.op is Op.SET and not e.lazy
        ]
        self._command = self._parsed([self.role.entrypoint, *named][-1], self.role.args)
        # Each edit, with the list item before its value: that may be the flag of a secret.
        self._made: list[tuple[Edit, Any]] = []
        self._last: dict[KeyPath, Edit] = {}
        self._options: dict[str, Any] = {}
        self._inner = False
        arguments = [edit for edit in edits if edit.path[0] == "args"]
        if arguments and not self._replaces_command(edits):
            with arguments[0].blamed():
                words = self._command.arguments()
            if words is not None:
                self._inner = True
                vars(self.role)["args"] = words[1:]

    def _parsed(self, entrypoint: str, args: Iterable[str]) -> Command:
        return Command(entrypoint, tuple(args), self.patch.launcher)

    def _replaces_command(self, edits: Sequence[Edit]) -> bool:
        """Whether the edits mean `Role.args` itself, not the arguments of the program within."""
        on_args = [edit for edit in edits if edit.path[0] == "args" and edit.op is not Op.APPEND]
        whole = [edit for edit in on_args if edit.path == ("args",)]
        if whole and any(edit.path == ("entrypoint",) for edit in edits):
            return True
        if not self._command.mentions_torchrun:
            return bool(on_args)
        plain = [edit.value for edit in whole if edit.op is Op.SET and not edit.lazy]
        for command in (self._parsed(self._command.entrypoint, args) for args in plain):
            # Arguments that spell out a launch of their own are not for the script.
            if command.in_shell and command.mentions_torchrun:
                return True
            if any(arg.startswith(("--nnodes", "--nproc", "--standalone")) for arg in command.args):
                return command.mentions_torchrun
        return False

    @property
    def has_torchrun(self) -> bool:
        return self._current_command().mentions_torchrun

    def _current_command(self) -> Command:
        return self._command if self._inner else self._parsed(self.role.entrypoint, self.role.args)

    def get(self, path: KeyPath) -> Any:
        """The value as its user would write it, or ABSENT."""
        head = str(path[0])
        if head in TORCHRUN_FIELDS:
            if head in self._options:
                return self._options[head]
            try:
                if head == "launcher":
                    return self._current_command().torchrun()[0].text
                text = torchrun.option(self._current_command(), head)
            except Invalid:
                return ABSENT
            return ABSENT if text is None else int(text) if text.isdigit() else text
        if path[:2] == SETUP:
            return read(list(self.patch.setup), path[2:])
        if head == "slurm":
            return read(self.patch.slurm, path[1:])
        if head == "pod":
            return self.patch.pod_value(path)
        if head == "args":
            return read([a.text if isinstance(a, Word) else a for a in self.role.args], path[1:])
        return copy.deepcopy(read(self.role, path))

    def make(self, edit: Edit) -> None:
        head = str(edit.path[0])
        self._made.append((edit, self._item_before(edit)))
        if head in TORCHRUN_FIELDS:
            self._options[head] = _DEFAULTS[head] if edit.op is Op.DELETE else edit.value
        elif edit.path == ("slurm",):
            self.patch.slurm.clear()
            self.patch.setup = []
        elif edit.path[:2] == SETUP:
            lines = {"setup": self.patch.setup}
            write(lines, MapOf(ListOf(TEXT)), edit.path[1:], edit.op, copy.copy(edit.value))
            self.patch.setup = lines.get("setup", [])
        elif head == "slurm":
            self.patch.slurm[str(edit.path[1])] = False if edit.op is Op.DELETE else edit.value
        elif edit.path == ("pod",) and edit.op is Op.DELETE:
            self.patch.pod.clear()
        elif head == "pod":
            self.patch.pod.append(edit)
        else:
            value = copy.deepcopy(edit.value)
            value = macros.mark(value) if head in ("args", "env", "metadata") else value
            write(self.role, Record(type(self.role)), edit.path, edit.op, value)
        self._last[edit.path] = edit

    def _item_before(self, edit: Edit) -> Any:
        last = edit.path[-1]
        if edit.op is Op.APPEND and edit.path == ("args",):
            return next((a.text if isinstance(a, Word) else a for a in self.role.args[-1:]), None)
        if edit.op is Op.APPEND:
            return self.get((*edit.path, -1))
        return self.get((*edit.path[:-1], last - 1)) if isinstance(last, int) and last else None

    def overrides(self) -> list[Override]:
        """The edits that were made, less their secrets."""
        found = []
        for edit, before in self._made:
            last = edit.path[-1]
            if edit.op is Op.APPEND:
                value = hide([before, *edit.value], str(last))[1:]
            elif isinstance(last, int):
                value = hide([before, edit.value])[1]
            else:
                value = hide(edit.value, edit.name)
            found.append(Override(edit.role, dotted(edit.path), edit.op.value, value, edit.source))
        return found

    def check_values(self) -> None:
        for path, edit in self._last.items():
            with edit.blamed():
                _check_range(path, self.get(path))
                _check_complete(read(self.role, path[:1]))

    def finish(self) -> specs.Role:
        role = self.role
        self.patch.typed_env |= {k for k, v in role.env.items() if isinstance(v, macros.Typed)}
        typed = [str(arg) for arg in role.args if isinstance(arg, macros.Typed)]
        if self._inner:
            self.patch.typed_args += map(self._command.quote, typed)
            command = self._command.with_arguments(list(role.args))
        else:
            command = self._parsed(role.entrypoint, self._whole_args())
            self.patch.typed_args += typed
        role.env, role.metadata = macros.escaped(role.env), macros.escaped(role.metadata)
        command = self._follow(command)
        role.args, self.patch.launcher = list(command.args), command.launcher
        if "launcher" in self._options:
            role.entrypoint = command.entrypoint
        sizes = self._last.get(("min_replicas",)) or self._last.get(("num_replicas",))
        if sizes and (role.min_replicas or 0) > role.num_replicas:
            raise sizes.error(
                f"expected min_replicas ({role.min_replicas}) to be at most "
                f"num_replicas ({role.num_replicas}); set both"
            )
        return role

    def _whole_args(self) -> list[str]:
        args = list(self.role.args)
        command = self._parsed(self.role.entrypoint, args)
        if command.mentions_torchrun and not command.in_shell:
            try:
                first = len(args) - len(command.torchrun()[2]) + 1
            except Invalid:
                first = len(args)
            for index in range(first, len(args)):
                if isinstance(args[index], macros.Typed):
                    args[index] = macros.Typed(macros.for_torchrun(args[index]))
        return list(macros.escaped(args))

    def _follow(self, command: Command) -> Command:
        """Carry the role's new values into its torchrun command."""
        if not command.mentions_torchrun:
            return command
        for name, value in self._options.items():
            with self._last[name,].blamed():
                if name == "launcher":
                    command = command.with_launcher(value)
                else:
                    command = torchrun.with_option(command, name, str(value))
        least = self._last.get(("min_replicas",))
        most = (
            self._last.get(("num_replicas",)) if self.role.num_replicas != self._replicas else None
        )
        rewritten = not self._inner and ("args",) in self._last
        if edit := most or least:
            with edit.blamed():
                try:
                    command = torchrun.resize(
                        command, self.role, self._replicas, min_given=least is not None
                    )
                except Invalid:
                    # The remedy for a refusal is to write the command by hand, so that must stand.
                    if not rewritten or self._last["args",].op is not Op.SET:
                        raise
        if edit := self._last.get(("port_map", "c10d")):
            with edit.blamed():
                command = torchrun.follow_port(command, self.role.port_map)
        return command


def _check_range(path: KeyPath, value: Any) -> None:
    head = str(path[0])
    if value is ABSENT or value is None:
        return
    if head in _LEAST and value < _LEAST[head]:
        raise Invalid(f"expected an int of {_LEAST[head]} or more, found {value}")
    if head == "nproc_per_node" and not (value in _PER_NODE or (type(value) is int and value > 0)):
        raise Invalid(f"expected an int above 0 or one of {', '.join(_PER_NODE)}, found {value!r}")
    if head == "port_map" and len(path) == 2 and not 0 <= value <= 65535:
        raise Invalid(f"expected a port from 0 to 65535, found {value}")
    if head == "resource" and path[1:] in (("cpu",), ("gpu",), ("memMB",)) and value < -1:
        raise Invalid(f"expected an int of 0 or more (or -1 for unset), found {value}")
    if head == "launcher" and not re.fullmatch(r"[\w./+@][\w./+@-]*", value):
        raise Invalid(f"expected a command's name, such as torchkeel-run, found {value!r}")
    if head in ("name", "entrypoint") and (not value or not value.isprintable()):
        raise Invalid(f"expected printable text, found {value!r}")


def _check_complete(value: Any) -> None:
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        if not hasattr(value, field.name):
            raise Invalid(f"a {type(value).__name__} needs {field.name!r}; add it")
