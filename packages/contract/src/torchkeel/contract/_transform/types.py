"""What type checkers see. At run time a transform is a plain function with two attributes."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from torch import nn

P = ParamSpec("P")
S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)
F = TypeVar("F", bound=Callable[..., nn.Module | Iterable[nn.Module]])
Target = TypeVar("Target", bound=nn.Module | Iterable[nn.Module])
Result = TypeVar("Result", bound=nn.Module | Iterable[nn.Module])
One = TypeVar("One", bound=nn.Module)
Many = TypeVar("Many", bound=Sequence[nn.Module])
Either = TypeVar("Either", bound=nn.Module | Sequence[nn.Module])


class Stateful(Generic[S_co]):
    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]

    if TYPE_CHECKING:

        def state(self, module: nn.Module) -> S_co:
            """The state of this transform on the module. Raises if it was never applied."""

        def is_applied(self, module: nn.Module) -> bool:
            """Whether this transform was applied to the module, or is being applied now."""


class Transform(Stateful[S_co], Generic[F, S_co]):
    """A function that returns modules keeps its exact type, generics and overloads included."""

    __call__: F


class InPlace(Stateful[S_co], Generic[Target, P, S_co]):
    """A function that returns None gives back its argument.

    A type variable cannot be bounded by another, so the subtype survives only where the function
    takes any module. One that asks for a narrower type checks that, and returns it.
    """

    if TYPE_CHECKING:

        @overload
        def __call__(
            self: "InPlace[nn.Module, P, S_co]", module: One, *args: P.args, **kwargs: P.kwargs
        ) -> One: ...
        @overload
        def __call__(
            self: "InPlace[Sequence[nn.Module], P, S_co]",
            module: Many,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Many: ...
        @overload
        def __call__(
            self: "InPlace[nn.Module | Sequence[nn.Module], P, S_co]",
            module: Either,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Either: ...
        @overload
        def __call__(self, module: Target, *args: P.args, **kwargs: P.kwargs) -> Target: ...
        def __call__(self, module: object, *args: object, **kwargs: object) -> object: ...  # type: ignore[misc]


class Decorator(Protocol[S_co]):
    @overload
    def __call__(self, function: F, /) -> Transform[F, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Target, P], None], /
    ) -> InPlace[Target, P, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[P, Result | None], /
    ) -> Transform[Callable[P, Result], S_co]: ...
