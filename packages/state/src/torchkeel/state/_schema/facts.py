"""What a stock state leaves out, as we record it beside one. torchdata ignores the key."""

from dataclasses import dataclass
from typing import Any

from torchkeel.state._values import Fields

KEY = "_torchkeel"
DISTRIBUTED = "distributed"


@dataclass(frozen=True, slots=True)
class Facts:
    """None stands for what the writer neither saw nor was told."""

    world_size: int | None = None
    size: int | None = None
    epoch: int | None = None
    seed: int | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    """The sampler's."""
    order: str | None = None
    """`distributed` if all ranks stride through one order."""

    @classmethod
    def read(cls, top: Fields) -> "Facts":
        if KEY not in top.data:
            return NONE
        own = top.child(KEY)
        own.check_version("loader", 1)

        def optional(name: str, kind: type) -> Any:
            return None if own.data.get(name) is None else own.typed(name, kind)

        return cls(
            world_size=own.optional_count("world_size", 1),
            size=own.optional_count("size"),
            epoch=optional("epoch", int),
            seed=optional("seed", int),
            shuffle=optional("shuffle", bool),
            drop_last=optional("drop_last", bool),
            order=optional("order", str),
        )

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **{name: getattr(self, name) for name in self.__slots__}}


NONE = Facts()
