"""Ties that reach outside the transformed layer, or that consist of shared memory."""

import pytest
import torch
from torch import nn

from packages.contract.tests.models import Net
from torchkeel.contract import ContractError, audit, contract, load_canonical_state_dict, snapshot


def renew(layer):
    layer.weight = nn.Parameter(layer.weight.detach().clone())


def trains_as_one(net):
    before = net.head.weight.detach().clone()
    net.embed.weight.detach().add_(1)
    return not net.head.weight.equal(before)


def sharing_memory():
    """As `load_state_dict(assign=True)` leaves a tied model."""
    net = Net()
    net.head.weight = nn.Parameter(net.embed.weight.detach())
    return net


def test_the_audit_finds_a_tie_that_a_transform_of_one_layer_broke():
    net = Net()
    before = snapshot(net)
    contract(renew)(net.head)
    assert [finding.code for finding in audit(net, before=before).findings] == ["untied"]


def test_an_outer_transform_may_tie_again_what_an_inner_one_unties():
    def outer(net, tie):
        contract(renew)(net.head)
        if tie:
            net.embed.weight = net.head.weight

    with pytest.raises(ContractError, match="outer: made changes"):
        contract(outer)(Net(), tie=False)
    assert trains_as_one(contract(outer)(Net(), tie=True))


@pytest.mark.parametrize("change", [lambda net: renew(net.head), nn.Module.double, nn.Module.eval])
def test_shared_memory_is_a_tie_for_the_decorator_and_the_audit(change):
    plain, net = sharing_memory(), sharing_memory()
    before = snapshot(plain)
    change(plain)
    codes = [finding.code for finding in audit(plain, before=before).findings]
    transform = contract(allow=["dtypes"])(lambda module: change(module))
    if trains_as_one(plain):
        assert (codes, transform(net)) == ([], net)
        return
    assert codes == ["untied"]
    with pytest.raises(ContractError, match=r"untied embed\.weight and head\.weight"):
        transform(net)
    assert trains_as_one(net)


def test_views_of_one_flat_buffer_are_no_tie():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    nn.utils.vector_to_parameters(torch.randn(12), net.parameters())
    assert snapshot(net).ties == ()
    assert contract(allow=["dtypes"])(nn.Module.double)(net)[1].weight.dtype == torch.float64


def test_parameters_whose_memory_was_freed_in_place_are_no_tie():
    net = nn.ParameterList(torch.ones(4)[start:] for start in (0, 0, 1, 1))
    for parameter in net:
        parameter.untyped_storage().resize_(0)
    assert snapshot(net).ties == ()


def test_two_values_for_one_piece_of_memory_are_not_loaded():
    net = sharing_memory()
    with pytest.raises(ContractError, match="gives them two values"):
        load_canonical_state_dict(net, {**net.state_dict(), "head.weight": torch.zeros(6, 4)})
