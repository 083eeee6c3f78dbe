"""`@contract`: check a declaration, and wrap its function."""

# mypy: disable-error-code="overload-overlap"

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Concatenate, overload

from torch import nn

from torchkeel.contract._errors import ContractError
from torchkeel.contract._transform import effects
from torchkeel.contract._transform.apply import Declaration
from torchkeel.contract._transform.effects import Effect
from torchkeel.contract._transform.keys import default_key
from torchkeel.contract._transform.types import (
    Decorator,
    F,
    OnEither,
    OnExactly,
    OnMany,
    OnOne,
    OnOneOrList,
    P,
    Result,
    S,
    Target,
    Transform,
)


@overload
def contract(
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
    function: Callable[Concatenate[nn.Module | Sequence[nn.Module], P], None], /
) -> OnEither[P, SimpleNamespace]: ...
@overload
def contract(
    function: Callable[Concatenate[nn.Module | list[nn.Module], P], None], /
) -> OnOneOrList[P, SimpleNamespace]: ...
@overload
def contract(
    function: Callable[Concatenate[nn.Module, P], None], /
) -> OnOne[P, SimpleNamespace]: ...
@overload
def contract(
    function: Callable[Concatenate[Sequence[nn.Module], P], None], /
) -> OnMany[P, SimpleNamespace]: ...
@overload
def contract(
    function: Callable[Concatenate[Target, P], None], /
) -> OnExactly[Target, P, SimpleNamespace]: ...
@overload
def contract(
    function: Callable[P, Result | None], /
) -> Transform[Callable[P, Result], SimpleNamespace]: ...
def contract(
    state_cls: object = SimpleNamespace, *, allow: Iterable[Effect] = (), name: str | None = None
) -> object:
    """Check that a function changes a module only in the ways that it declares.

    The function's first argument is a module or a sequence of modules. It may change them in place
    and return None, or return them, or return replacements. It can be applied once to each module,
    and gains the methods `.state(module)` and `.is_applied(module)`.

    If it raises, or makes a change that `allow` does not list, the modules are restored and you can
    try again. Collectives and writes into tensors cannot be undone. If a failed call wrote into a
    module's tensors, that module refuses every later transform.

    Args:
        state_cls: Called with no arguments, once for each call of the transform.
        allow: The kinds of change that it may make.
        name: The key of its state, and its name in `applied`. Give one if saved models must
            outlive a move or renaming of the function.

    Examples:
        >>> @contract.contract(allow=["requires_grad"])
        ... def freeze(module: torch.nn.Module) -> None:
        ...     module.requires_grad_(False)
        ...     freeze.state(module).count = len(list(module.parameters()))
        >>> layer = freeze(torch.nn.Linear(4, 4))
        >>> freeze.is_applied(layer), freeze.state(layer).count
        (True, 2)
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
    declaration = Declaration(name or default_key(function), label, state_cls, allowed)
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
            return declaration.apply(target, lambda it: function(*args, **{keyword: it}, **kwargs))
        return declaration.apply(target, lambda it: function(it, *args, **kwargs))

    functools.update_wrapper(transform, function)
    vars(transform).update(state=declaration.state, is_applied=declaration.is_applied)
    return transform
