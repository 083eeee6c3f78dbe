from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from packages.contract.tests.models import Net, picture
from torchkeel.contract import ContractError, Effect, contract


def move_last(net):
    embed = net.embed
    del net.embed
    net.embed = embed


def rename_key(module, state_dict, prefix, metadata):
    state_dict[f"{prefix}renamed"] = state_dict.pop(f"{prefix}weight")


def put(path, value):
    parent, _, name = path.rpartition(".")
    return lambda net: setattr(net.get_submodule(parent), name, value(net))


# Each change, the one effect that it needs, and what the error must say.
CHANGES = [
    (put("extra", lambda _: nn.Parameter(torch.ones(1))), "add_parameters", "parameters extra"),
    (put("module.0.bias", lambda _: None), "remove_parameters", "parameters module.0.bias"),
    (lambda net: net.register_buffer("b", torch.ones(1)), "add_buffers", "buffers b"),
    (put("module.1.running_var", lambda _: None), "remove_buffers", "module.1.running_var"),
    (put("act", lambda _: nn.ReLU()), "add_modules", "added the modules act"),
    (lambda net: delattr(net, "spare"), "remove_modules", "removed the modules spare"),
    (move_last, "order", "order of the modules from embed, module.* to module, "),
    (
        lambda net: net.register_buffer("gain", net.gain, persistent=False),
        "state_dict_keys",
        "removed the state_dict keys gain",
    ),
    (
        lambda net: net.module[0].register_state_dict_post_hook(rename_key),
        "state_dict_keys",
        "added the state_dict keys module.0.renamed",
    ),
    (
        put("head.weight", lambda net: nn.Parameter(net.embed.weight.clone())),
        "ties",
        "untied embed.weight and head.weight",
    ),
    (
        put("module.2.weight", lambda net: net.module[0].weight),
        "ties",
        " tied module.0.weight and module.2.weight",
    ),
    (
        lambda net: setattr(net.module[2].bias, "data", torch.ones(5)),
        "shapes",
        r"module.2.bias from \(4,\) to \(5,\)",
    ),
    (lambda net: net.module[1].half(), "dtypes", "1.weight from torch.float32 to torch.float16"),
    (
        lambda net: net.embed.requires_grad_(False),
        "requires_grad",
        "embed.weight from True to False",
    ),
]


def build():
    net = Net()
    net.spare = nn.Identity()
    return net


def transform_of(*changes, allow=()):
    @contract(allow=allow, name="change")
    def transform(net):
        for change in changes:
            change(net)

    return transform


def test_every_effect_has_a_case():
    assert {effect for _, effect, _ in CHANGES} == set(get_args(Effect))


@pytest.mark.parametrize(("change", "effect", "message"), CHANGES, ids=[c[1] for c in CHANGES])
def test_a_change_needs_its_own_effect_and_no_other(change, effect, message):
    net = build()
    before = picture(net)
    others = [other for other in get_args(Effect) if other != effect]
    with pytest.raises(ContractError, match=message) as caught:
        transform_of(change, allow=others)(net)
    assert f"add ['{effect}'] to allow" in str(caught.value)
    assert caught.value.names
    assert picture(net) == before
    transform_of(change, allow=[effect])(net)
    assert picture(net)[1:] != before[1:] or len(picture(net)[0]) != len(before[0])


@given(st.lists(st.sampled_from(CHANGES), min_size=1, unique_by=lambda case: case[1]))
def test_any_mixture_of_changes_is_undone(cases):
    net = build()
    before = picture(net)
    with pytest.raises(ContractError):
        transform_of(*(change for change, _, _ in cases))(net)
    assert picture(net) == before


def test_a_like_replacement_and_a_write_need_no_effect():
    swap = put("module.0", lambda _: nn.Linear(4, 4))
    net = transform_of(swap, lambda net: net.gain.zero_())(Net())
    assert not net.gain.any()


def test_a_new_layer_under_a_checkpoint_wrapper_brings_its_own_keys():
    net = Net()
    net.module = checkpoint_wrapper(net.module)
    grow = transform_of(
        lambda net: net.module.append(nn.Linear(4, 4)), allow=["add_modules", "add_parameters"]
    )
    assert "module.3.weight" in grow(net).state_dict()


def test_wrapping_a_child_changes_names():
    with pytest.raises(ContractError, match=r"removed the parameters head\.weight"):
        transform_of(put("head", lambda net: checkpoint_wrapper(net.head)))(Net())


def test_extra_state_from_a_new_class_is_a_new_key():
    class Noted(nn.Linear):
        def get_extra_state(self):
            return 1

    with pytest.raises(ContractError, match=r"keys head\._extra_state"):
        transform_of(put("head.__class__", lambda _: Noted))(Net())


def test_a_long_list_is_cut_in_the_message_but_whole_in_names():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(50)))
    with pytest.raises(ContractError, match="and 94 more") as caught:
        transform_of(nn.Module.double)(model)
    assert caught.value.names == tuple(model.state_dict())
