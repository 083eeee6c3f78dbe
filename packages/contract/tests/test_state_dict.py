import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)

from packages.contract.tests.models import Net, picture
from torchkeel.contract import ContractError, canonical_state_dict, load_canonical_state_dict

WRAPPERS = {
    "checkpoint": checkpoint_wrapper,
    "offload": offload_wrapper,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "parallel": nn.DataParallel,
}
PLACES = ["module.0", "module.1", "module", "head", ""]
nestings = st.tuples(*[st.lists(st.sampled_from(list(WRAPPERS)), max_size=3) for _ in PLACES])


def wrapped(net, nesting):
    for place, names in zip(PLACES, nesting, strict=True):
        module = net.get_submodule(place)
        for name in names:
            # torch refuses to compile what looks like a compiled module.
            if not (name == "compile" and hasattr(module, "get_compiler_config")):
                module = WRAPPERS[name](module)
        if place:
            net.set_submodule(place, module)
    return module


@given(nestings, nestings)
def test_any_nesting_has_the_bare_models_keys_and_loads_into_any_other(first, second):
    source, target = Net(), Net()
    bare, tensors = source.state_dict(), target.state_dict()
    saved = canonical_state_dict(wrapped(source, first))
    assert list(saved) == list(bare)
    assert saved._metadata == bare._metadata
    load_canonical_state_dict(wrapped(target, second), saved)
    torch.testing.assert_close(tensors, bare, rtol=0, atol=0)


def test_a_users_submodule_keeps_a_wrappers_name():
    inner = nn.ModuleDict({"_orig_mod": nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})})
    model = nn.DataParallel(nn.ModuleDict({"module": inner}))
    assert list(canonical_state_dict(model)) == ["module._orig_mod.module.weight"]


def test_a_child_called_module_under_checkpoint_and_data_parallel():
    model = checkpoint_wrapper(nn.DataParallel(checkpoint_wrapper(Net())))
    assert list(canonical_state_dict(model)) == list(Net().state_dict())


def test_extra_state_and_versions_reach_the_module():
    class Noted(nn.Module):
        _version = 5
        note = version = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

        def _load_from_state_dict(self, state_dict, prefix, metadata, *args):
            self.version = metadata.get("version")
            super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    source, target = Noted(), Noted()
    source.note = {"a": 1}
    saved = canonical_state_dict(nn.DataParallel(source))
    load_canonical_state_dict(checkpoint_wrapper(target), saved)
    assert (target.note, target.version) == ({"a": 1}, 5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.pop("gain"), "lacks gain"),
        (lambda d: d.update({"other": 1, 2: 3}), "unexpected keys other, 2"),
        (lambda d: d.update(gain=torch.ones(5)), r"gain \(expected shape \(4,\), found \(5,\)"),
        (lambda d: d.update(gain=[1.0] * 4), "expected a tensor, found list"),
        (lambda d: d.update(gain=torch.ones(4, device="meta")), "no data"),
        (lambda d: d.update({"module.1.num_batches_tracked": torch.tensor(0.5)}), "torch.int64"),
        (lambda d: d.update({"head.weight": torch.ones(6, 4)}), "ties it to embed.weight"),
    ],
)
def test_a_checkpoint_that_does_not_fit_loads_nothing(spoil, message):
    net, saved = Net(), canonical_state_dict(Net())
    before = picture(net)
    spoil(saved)
    with pytest.raises(ContractError, match=message):
        load_canonical_state_dict(nn.DataParallel(net), saved)
    assert picture(net) == before


def test_a_meta_model_is_refused_and_a_lazy_one_is_filled():
    saved = canonical_state_dict(nn.Linear(3, 2))
    with pytest.raises(ContractError, match="call to_empty first"):
        load_canonical_state_dict(nn.Linear(3, 2, device="meta"), saved)
    load_canonical_state_dict(lazy := nn.LazyLinear(2), saved)
    assert torch.equal(lazy.weight, saved["weight"])


def test_bad_arguments_are_named():
    with pytest.raises(ContractError, match="found list"):
        canonical_state_dict([Net()])
    with pytest.raises(ContractError, match="expected a state dict, found str"):
        load_canonical_state_dict(Net(), "model.pt")


def test_a_loading_hook_that_raises_says_that_the_model_is_partly_loaded():
    net, saved = Net(), Net().state_dict()
    net.head.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="partly loaded; load it again"):
        load_canonical_state_dict(net, saved)
    assert net.embed.weight.equal(saved["embed.weight"])


def test_a_tensor_on_a_wrapper_may_not_take_the_name_of_one_inside_it():
    wrapper = nn.DataParallel(nn.Linear(2, 2))
    wrapper.register_buffer("bias", torch.zeros(2))
    with pytest.raises(ContractError, match=r"bias, module\.bias would have one canonical name"):
        canonical_state_dict(wrapper)
