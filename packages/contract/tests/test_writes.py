"""A failed transform that wrote into tensors cannot be undone, and must not be tried again."""

import copy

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
    "then converted": lambda layer: (layer.weight.detach().add_(1), layer.half()),
    "a buffer": lambda layer: layer.count.add_(1),
}
HARMLESS = {
    "reads": lambda layer: (layer.weight.data.sum(), layer.weight.detach().numpy().sum()),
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


def test_a_broken_promise_does_not_claim_that_writes_were_undone():
    with pytest.raises(ContractError, match="could not be undone") as caught:
        merge(layers(), lambda layer: through_data(layer.requires_grad_(False)), False)
    assert "was undone" not in str(caught.value)


def test_inference_tensors_have_no_version_and_are_compared():
    with torch.inference_mode():
        model = layers()
        with pytest.raises(KeyError, match=r"writes into 0\.weight"):
            merge(model, lambda layer: layer.weight.add_(1), True)
