"""What type checkers see. At run time a transform is a plain function with two attributes."""

# The overloads run from the widest first parameter to the narrowest, and so overlap by design.
# mypy: disable-error-code="overload-overlap"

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
One_co = TypeVar("One_co", bound=nn.Module, covariant=True)
Many = TypeVar("Many", bound=Sequence[nn.Module])
OneOrList = TypeVar("OneOrList", bound=nn.Module | list[Any])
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


# A function that returns None gives back its argument. A type variable cannot be bounded by
# another, so keeping the argument's subtype takes one class for each kind of first parameter.


class OnEither(Stateful[S_co], Generic[P, S_co]):
    if TYPE_CHECKING:

        def __call__(self, module: Either, *args: P.args, **kwargs: P.kwargs) -> Either: ...


class OnOneOrList(Stateful[S_co], Generic[P, S_co]):
    if TYPE_CHECKING:

        def __call__(self, module: OneOrList, *args: P.args, **kwargs: P.kwargs) -> OneOrList: ...


class OnOne(Stateful[S_co], Generic[P, S_co]):
    if TYPE_CHECKING:

        def __call__(self, module: One, *args: P.args, **kwargs: P.kwargs) -> One: ...


class OnMany(Stateful[S_co], Generic[P, S_co]):
    if TYPE_CHECKING:

        def __call__(self, module: Many, *args: P.args, **kwargs: P.kwargs) -> Many: ...


class Both(Protocol[S_co, One_co]):
    """An intersection of two types, from two of a module's methods that return `Self`."""

    def cpu(self) -> S_co: ...
    def eval(self) -> One_co: ...


class OnExactly(Stateful[S_co], Generic[Target, P, S_co]):
    """The function asks for a narrower type. A module keeps its own, and a sequence takes that."""

    if TYPE_CHECKING:

        @overload
        def __call__(self, module: Both[Target, One], *args: P.args, **kwargs: P.kwargs) -> One: ...
        @overload
        def __call__(self, module: Target, *args: P.args, **kwargs: P.kwargs) -> Target: ...
        def __call__(self, module: Any, *args: Any, **kwargs: Any) -> Any: ...


class Decorator(Protocol[S_co]):
    @overload
    def __call__(self, function: F, /) -> Transform[F, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[nn.Module | Sequence[nn.Module], P], None], /
    ) -> OnEither[P, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[nn.Module | list[nn.Module], P], None], /
    ) -> OnOneOrList[P, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[nn.Module, P], None], /
    ) -> OnOne[P, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Sequence[nn.Module], P], None], /
    ) -> OnMany[P, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Target, P], None], /
    ) -> OnExactly[Target, P, S_co]: ...
    @overload
    def __call__(
        self, function: Callable[P, Result | None], /
    ) -> Transform[Callable[P, Result], S_co]: ...
