"""A failed transform that wrote into tensors cannot be undone, and must not be tried again."""

import copy
import ctypes
from pathlib import Path

import pytest
import torch
from torch import nn

from torchkeel.contract import ContractError, contract


def through_data(layer):
    layer.weight.data += 1


def through_numpy(layer):
    layer.weight.detach().numpy()[0] += 1


WRITES = {
    "in place": lambda layer: layer.weight.detach().add_(1),
    "data": through_data,
    "a view of data": lambda layer: layer.weight.data[0].mul_(2),
    "numpy": through_numpy,
    "a pointer": lambda layer: ctypes.memset(layer.weight.data_ptr(), 0, 4),
    "the storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "then converted": lambda layer: (layer.weight.detach().add_(1), layer.half()),
    "a buffer": lambda layer: layer.count.add_(1),
}
HARMLESS = {
    "reads": lambda layer: (layer.weight.data.sum(), layer.weight.detach().numpy().sum()),
    "its address": lambda layer: (layer.weight.data_ptr(), layer.weight.untyped_storage().nbytes()),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    "converted first": lambda layer: through_data(layer.double()),
    "converted, then in place": lambda layer: layer.double().weight.detach().add_(1),
    "a copy": lambda layer: layer.weight.data.clone().add_(1),
}


@contract(allow=["dtypes"])
def merge(module, change, fail):
    change(module[0] if isinstance(module, nn.Sequential) else module)
    if fail:
        raise KeyError("halfway")


def layers():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].register_buffer("count", torch.zeros(1))
    return model


@pytest.mark.parametrize("change", [*WRITES, *HARMLESS])
def test_a_retry_is_refused_exactly_when_values_were_changed(change):
    model = layers()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError) as caught:
        merge(model, (WRITES | HARMLESS)[change], True)
    intact = all(value.equal(before[key]) for key, value in model.state_dict().items())
    assert intact == (change in HARMLESS) == (not hasattr(caught.value, "__notes__"))
    if intact:
        assert merge.is_applied(merge(model, through_data, False))
        return
    for target in (model, model[0], copy.deepcopy(model)):
        with pytest.raises(ContractError, match="could not be undone; build the model again"):
            merge(target, through_data, False)
    merge(model[1], through_data, False)


@pytest.mark.parametrize("width", [2, 256])
@pytest.mark.parametrize("alias", [lambda t: t.data, lambda t: t.detach().numpy()])
@pytest.mark.parametrize("rows", [[0, 1], [1, 0], [0, 0]], ids=["same", "swapped", "lost"])
def test_a_write_through_an_alias_from_before_the_call_is_noticed(width, alias, rows):
    layer = nn.Linear(width, width)
    was, earlier = layer.weight.detach().clone(), alias(layer.weight)
    with pytest.raises(KeyError) as caught:
        merge(layer, lambda _: earlier.__setitem__([0, 1], earlier[rows]), True)
    assert hasattr(caught.value, "__notes__") == (not layer.weight.equal(was))


@pytest.mark.parametrize("dtype", ["float4_e2m1fn_x2", "uint4", "bits8", "bits16"])
@pytest.mark.parametrize("width", [4, 512])
def test_a_write_into_a_packed_dtype_is_noticed_through_an_earlier_alias(dtype, width):
    layer, raw = nn.Linear(2, 2), torch.zeros(width, width, dtype=torch.uint8)
    layer.register_buffer("packed", raw.view(getattr(torch, dtype)).t())
    assert merge.is_applied(merge(nn.Sequential(layer), lambda _: None, False))
    with pytest.raises(KeyError, match=r"writes into packed"):
        merge(layer, lambda _: raw.numpy().fill(1), True)


def test_a_tensor_whose_memory_was_freed_in_place_is_not_read():
    layer = nn.Linear(256, 256)
    alias = layer.weight.data
    alias.untyped_storage().resize_(0)
    assert merge.is_applied(merge(layer, lambda _: None, False))


def test_a_half_written_model_still_refuses_transforms_after_it_was_saved():
    model = torch.load(Path(__file__).with_name("fixtures") / "half-applied.pt", weights_only=False)
    with pytest.raises(ContractError, match="earlier call of merge failed") as caught:
        merge(model, through_data, False)
    assert (caught.value.names, model[0].weight.tolist()) == (("0",), [[2.0]])


@pytest.mark.filterwarnings("ignore:.*(beta|prototype) sta")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_tensor_with_no_storage_of_its_own_is_no_obstacle(convert):
    layer = nn.Linear(2, 2)
    layer.register_buffer("mask", convert(torch.eye(2)))
    assert merge.is_applied(merge(layer, through_data, False))


def test_a_broken_promise_does_not_claim_that_writes_were_undone():
    with pytest.raises(ContractError, match="could not be undone") as caught:
        merge(layers(), lambda layer: through_data(layer.requires_grad_(False)), False)
    assert "was undone" not in str(caught.value)


def test_inference_tensors_have_no_version_and_are_compared():
    with torch.inference_mode():
        model = layers()
        with pytest.raises(KeyError, match=r"writes into 0\.weight"):
            merge(model, lambda layer: layer.weight.add_(1), True)
