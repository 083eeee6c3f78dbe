"""Read by mypy and pyright, never run. Exactly the lines that end in `# wrong` must be errors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, assert_type, overload

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from torchkeel.contract import (
    Effect,
    Finding,
    Report,
    applied,
    assert_ranks_agree,
    audit,
    checkpoint,
    contract,
    fully_shard,
    is_fully_sharded,
    replicate,
    snapshot,
)
from torchkeel.contract.testing import check_transform

M = TypeVar("M", bound=nn.Module)


@dataclass
class Count:
    calls: int = 0


class Plain:
    label: str = ""


class Net(nn.Module):
    width: int = 4


class Wide(nn.Linear):
    pass


net = Net()
wide = Wide(2, 2)
linear = nn.Linear(2, 2)
linears = [nn.Linear(2, 2), nn.Linear(2, 2)]
pair = (nn.Linear(2, 2), Net())


@contract(Count)
def generic(module: M, rank: int, *, alpha: float = 1.0) -> M:
    generic.state(module).calls += 1
    return module


@contract(Plain, allow=["add_parameters", "ties"], name="concrete")
def concrete(layer: nn.Linear, /, *names: str, **scales: float) -> nn.Linear:
    return layer


@contract()
def replaces(model: nn.Linear) -> Net:
    return Net()


@contract(state_cls=Count)
def many(modules: Sequence[M]) -> list[M]:
    return list(modules)


@contract
def bare(module: M, flag: bool = False) -> M:
    return module


@contract(Count)
def in_place(module: nn.Module, rank: int = 1, *, mode: Literal["a", "b"] = "a") -> None:
    in_place.state(module).calls += rank


@contract
def bare_in_place(module: nn.Module) -> None: ...


@contract()
def only_linear(module: nn.Linear) -> None: ...


@contract(Count)
def layer_in_place(module: nn.Linear | nn.Conv2d, rank: int) -> None: ...


@contract()
def linears_in_place(modules: Sequence[nn.Linear]) -> None: ...


@contract()
def many_in_place(modules: Sequence[nn.Module], rank: int) -> None: ...


@contract()
def either(module: nn.Module | Sequence[nn.Module]) -> None: ...


@contract()
def either_list(module: nn.Module | list[nn.Module]) -> None: ...


@contract()
def iterable(modules: Iterable[nn.Module]) -> None: ...


@contract()
def generic_in_place(module: M) -> None: ...


@contract()
def maybe(module: nn.Linear, rank: int) -> nn.Linear | None:
    return module if rank else None


@overload
def _overloaded(module: M) -> M: ...
@overload
def _overloaded(module: list[M]) -> list[M]: ...
def _overloaded(module: M | list[M]) -> M | list[M]:
    return module


overloaded = contract(Count)(_overloaded)

# Parameters, keywords and the module's subtype.
assert_type(generic(net, 4), Net)
assert_type(generic(module=linear, rank=4, alpha=0.5), nn.Linear)
assert_type(generic(net, 4).width, int)
assert_type(concrete(linear, "a", "b", x=1.0), nn.Linear)
assert_type(replaces(model=linear), Net)
assert_type(bare(net, flag=True), Net)
assert_type(overloaded(net), Net)
assert_type(overloaded(linears), list[nn.Linear])
generic(net)  # wrong
generic(net, "4")  # wrong
generic(net, 4, 0.5)  # wrong
generic(net, 4, alhpa=0.5)  # wrong
generic("net", 4)  # wrong
concrete(net)  # wrong
concrete(linear, x="1")  # wrong
bare(net, flag=3.5)  # wrong

# Sequences.
assert_type(many(linears), list[nn.Linear])
assert_type(many((linear, linear)), list[nn.Linear])
many(linear)  # wrong
many([1, 2])  # wrong

# Functions that return None.
assert_type(in_place(net), Net)
assert_type(in_place(module=linear, rank=2, mode="b"), nn.Linear)
assert_type(bare_in_place(net), Net)
assert_type(only_linear(linear), nn.Linear)
assert_type(only_linear(wide), Wide)
assert_type(layer_in_place(module=wide, rank=1), Wide)
assert_type(linears_in_place(linears), Sequence[nn.Linear])
assert_type(many_in_place(linears, 1), list[nn.Linear])
assert_type(many_in_place(pair, rank=1), tuple[nn.Linear, Net])
assert_type(either(net), Net)
assert_type(either(linears), list[nn.Linear])
assert_type(either_list(net), Net)
assert_type(iterable(linears), list[nn.Linear])
assert_type(generic_in_place(net), Net)
assert_type(maybe(linear, 1), nn.Linear)
in_place(net, mode="c")  # wrong
in_place(net, rnak=2)  # wrong
in_place(linears)  # wrong
only_linear(net)  # wrong
only_linear(nn.Module())  # wrong
only_linear(torch.ones(1))  # wrong
layer_in_place(net, 1)  # wrong
layer_in_place(wide, "1")  # wrong
linears_in_place([net])  # wrong
linears_in_place(linear)  # wrong
many_in_place(linears)  # wrong
many_in_place(linear, 1)  # wrong
either(3)  # wrong
maybe(linear)  # wrong

# State and attributes.
assert_type(generic.state(net), Count)
assert_type(concrete.state(linear).label, str)
assert_type(in_place.state(net).calls, int)
assert_type(in_place.is_applied(net), bool)
assert_type(generic.__name__, str)
assert_type(in_place.__name__, str)
bare.state(net).anything = 1
callback: Callable[[nn.Linear], nn.Linear] = concrete
narrow_callback: Callable[[nn.Linear], nn.Linear] = only_linear
other_callback: Callable[[nn.Module], object] = in_place
print(generic.state(net).cals)  # wrong
generic.state(net).calls = "1"  # wrong
generic.state(linears)  # wrong
print(generic.stat)  # wrong


# The decorator's own arguments.
def counts(module: nn.Module) -> int:
    return 1


effects: list[Effect] = ["dtypes"]
contract(allow=effects)
contract(allow=("shapes", "order"))
contract(allow={"shapes"})
contract(allow=["dtype"])  # wrong
contract(name=3)  # wrong
contract()(counts)  # wrong

# torch's transforms.
assert_type(fully_shard(net, mp_policy=MixedPrecisionPolicy()), Net)
assert_type(fully_shard(linears, reshard_after_forward=2), list[nn.Linear])
assert_type(replicate(net, find_unused_parameters=True), Net)
assert_type(checkpoint(linear, preserve_rng_state=False), nn.Linear)
fully_shard(net)(torch.ones(2))
if is_fully_sharded(net):
    net.set_requires_gradient_sync(False)
    assert_type(net.width, int)
    net.set_requires_gradient_sync("no")  # wrong
fully_shard(net, reshard_after_foward=True)  # wrong
fully_shard(net, mp_policy=torch.bfloat16)  # wrong
replicate(net, find_unused_paramters=True)  # wrong
replicate(linears)  # wrong
checkpoint(net, use_reentrant=True)  # wrong

# The rest.
optimizer = torch.optim.SGD(linear.parameters())
assert_type(audit(linears, [optimizer], before=snapshot(linears)), Report)
assert_type(audit(linear, optimizer).findings, tuple[Finding, ...])
assert_type(applied(linear), tuple[str, ...])
check_transform(only_linear, lambda: nn.Linear(2, 2), torch.ones(2))
audit(linear, before=linear)  # wrong
audit(linear).raise_if_any(ignore=["united"])  # wrong
assert_ranks_agree(linear, timeout="60")  # wrong
