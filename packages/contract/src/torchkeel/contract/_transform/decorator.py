"""Apply a transform once, check what it changed, and undo it if it fails."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Concatenate, overload

from torch import nn

from torchkeel.contract import _ledger
from torchkeel.contract._errors import ContractError
from torchkeel.contract._transform import conflicts, effects
from torchkeel.contract._transform.effects import Effect
from torchkeel.contract._transform.keys import default_key
from torchkeel.contract._transform.types import (
    Decorator,
    F,
    InPlace,
    P,
    Result,
    S,
    Target,
    Transform,
)
from torchkeel.contract._tree import layers, one_module, several_modules
from torchkeel.contract._upstream.capture import Backup, Scan


@overload
def contract(  # type: ignore[overload-overlap]
    state_cls: type[S], *, allow: Iterable[Effect] = (), name: str | None = None
) -> Decorator[S]: ...
@overload
def contract(
    *, allow: Iterable[Effect] = (), name: str | None = None
) -> Decorator[SimpleNamespace]: ...
@overload
def contract(function: F, /) -> Transform[F, SimpleNamespace]: ...
@overload
def contract(
    function: Callable[Concatenate[Target, P], None], /
) -> InPlace[Target, P, SimpleNamespace]: ...
@overload
def contract(
    function: Callable[P, Result | None], /
) -> Transform[Callable[P, Result], SimpleNamespace]: ...
def contract(
    state_cls: object = SimpleNamespace, *, allow: Iterable[Effect] = (), name: str | None = None
) -> object:
    """Make a function into a transform that applies once per module and keeps its promises.

    The function takes a module or a sequence of modules first. It returns the same, replacements,
    or None, which means the same. It gains `.state(module)` and `.is_applied(module)`.

    If it raises, or changes what `allow` does not list, the modules are put back and it can be
    tried again. Writes into tensors and collectives are not undone.

    Args:
        state_cls: Called with no arguments, once for each call of the transform.
        allow: The kinds of change that it may make.
        name: The key of its state, and its name in `applied`. Give one if saved models must
            outlive a move or renaming of the function.
    """
    allowed = effects.parse(allow)
    if name is not None and not (isinstance(name, str) and name):
        raise ContractError(f"contract: expected a non-empty string as name, found {name!r}")
    if isinstance(state_cls, type):
        _check_state_class(state_cls)
        return functools.partial(_decorate, state_cls=state_cls, allowed=allowed, name=name)
    return _decorate(state_cls, state_cls=SimpleNamespace, allowed=allowed, name=name)


def _check_state_class(cls: type) -> None:
    try:
        inspect.signature(cls).bind()
    except ValueError:
        pass  # A built-in type with no signature.
    except TypeError as error:
        raise ContractError(
            f"contract: expected {cls.__name__}() to take no arguments, found it {error}; "
            "give its fields defaults"
        ) from None


def _first_parameter(function: Callable[..., object], label: str) -> inspect.Parameter:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.kind is first.VAR_KEYWORD:
        raise ContractError(f"{label}: expected a first parameter for the module, found none")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise ContractError(f"{label}: expected a plain function, found an async one")
    return first


def _decorate(
    function: object, *, state_cls: type, allowed: frozenset[str], name: str | None
) -> Callable[..., object]:
    if not callable(function) or isinstance(function, nn.Module | type):
        raise ContractError(
            f"contract: expected a state class or a function, found {type(function).__name__}"
        )
    label = name or str(getattr(function, "__name__", type(function).__name__))
    terms = _Terms(name or default_key(function), label, state_cls, allowed)
    first = _first_parameter(function, label)
    keyword, by_keyword = first.name, first.kind is first.KEYWORD_ONLY
    # To type checkers, the first parameter of a function that returns None is always `module`.
    spellings = {keyword, "module"} - set(list(inspect.signature(function).parameters)[1:])

    def transform(*args: Any, **kwargs: Any) -> object:
        if args and not by_keyword:
            target, args = args[0], args[1:]
        elif given := spellings & kwargs.keys():
            target = kwargs.pop(min(given))
        else:
            raise TypeError(f"{label}() missing its first argument, {keyword!r}")
        if by_keyword:
            return terms.apply(target, lambda it: function(*args, **{keyword: it}, **kwargs))
        return terms.apply(target, lambda it: function(it, *args, **kwargs))

    functools.update_wrapper(transform, function)
    vars(transform).update(state=terms.state, is_applied=terms.is_applied)
    return transform


@dataclass(frozen=True, slots=True)
class _Terms:
    key: str
    label: str
    state_cls: type
    allowed: frozenset[str]

    def is_applied(self, module: nn.Module) -> bool:
        return self.key in self._entries(module, "is_applied")

    def state(self, module: nn.Module) -> object:
        entries = self._entries(module, "state")
        if self.key not in entries:
            namesake = any(label == self.label for label, _, _ in entries.values())
            raise ContractError(
                f"{self.label}.state: {self.label} was never applied to this "
                f"{type(module).__name__}; "
                + (
                    "another function of that name was: if they are one transform, give it name="
                    if namesake
                    else "apply it first, or ask is_applied"
                )
            )
        state = entries[self.key][1]
        if type(state).__name__ != self.state_cls.__name__ and not isinstance(
            state, self.state_cls
        ):
            raise ContractError(
                f"{self.label}.state: expected a {self.state_cls.__name__}, found a "
                f"{type(state).__name__}; two transforms share this name, so rename one"
            )
        return state

    def _entries(self, module: nn.Module, method: str) -> dict[str, _ledger.Entry]:
        if not isinstance(module, nn.Module):
            one_module(module, f"{self.label}.{method}")
        return _ledger.read(layers(module)[-1])

    def apply(self, target: object, call: Callable[[object], object]) -> object:
        inputs = several_modules(target, self.label)
        if not isinstance(target, nn.Module | Sequence):
            target = list(inputs)  # Reading it has used up the caller's iterator.
        chains = [layers(module) for module in inputs]
        for index, chain in enumerate(chains):
            if self.key in _ledger.read(chain[-1]):
                which = f"item {index}, a" if len(inputs) > 1 else "this"
                raise ContractError(
                    f"{self.label}: already applied to {which} {type(chain[0]).__name__}; "
                    "a transform applies once per module"
                )
        before = Scan(inputs)
        backup = Backup(before)
        if not conflicts.RESHAPING.isdisjoint(self.allowed):
            conflicts.check_before(self.label, before, backup)
        state = self.state_cls()
        try:
            for chain in chains:
                entry = (self.label, state, _ledger.torch_transforms(chain))
                _ledger.write(chain[-1], {**_ledger.read(chain[-1]), self.key: entry})
            result = call(target)
            if result is None:
                result = target
            outputs = several_modules(result, f"{self.label}: its result")
            self._check(before, Scan(outputs), backup)
        except BaseException:
            backup.restore()
            if isinstance(target, list):
                target[:] = inputs
            raise
        for chain, output in zip(chains, outputs, strict=True):
            if output is not chain[0]:
                self._hand_over(chain[-1], layers(output)[-1])
        return result if isinstance(result, nn.Module | Sequence) else outputs

    def _hand_over(self, old: nn.Module, new: nn.Module) -> None:
        """A replacement stands for the original, so it takes on the original's history."""
        entries = _ledger.read(old)
        _ledger.write(new, {**entries, **_ledger.read(new), self.key: entries[self.key]})

    def _check(self, before: Scan, after: Scan, backup: Backup) -> None:
        if len(after.roots) != len(before.roots):
            raise ContractError(
                f"{self.label}: expected it to return {len(before.roots)} module(s), found "
                f"{len(after.roots)}; return one for each that it takes, or None"
            )
        if (
            before.records == after.records
            and before.keys == after.keys
            and list(map(id, before.roots)) == list(map(id, after.roots))
        ):
            return
        old, new = effects.layout(before), effects.layout(after)
        if broken := [c for c in effects.changes(old, new) if c.effect not in self.allowed]:
            needed = list(dict.fromkeys(change.effect for change in broken))
            raise ContractError(
                f"{self.label}: made changes that it does not declare, and was undone:\n"
                + "".join(f"  {change.description}\n" for change in broken)
                + f"fix the transform, or add {needed} to allow",
                dict.fromkeys(name for change in broken for name in change.names),
            )
        conflicts.check_after(self.label, before, after, backup, old, new)
