import gc
import multiprocessing
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from torchkeel.contract import ContractError, contract
from torchkeel.contract.testing import check_transform

INPUT = torch.linspace(-1, 1, 12).reshape(3, 4)


def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def doubled(module, args, output):
    return output * 2


@contract
def double(module):
    module.register_forward_hook(doubled)


def failures(transform, **options):
    with pytest.raises(ContractError) as caught:
        check_transform(transform, build, INPUT, **{"compose_with": [], **options})
    return caught.value.names


def test_a_sound_transform_passes_and_nothing_is_left_behind():
    seed = torch.get_rng_state()
    outcomes = check_transform(lambda model: double(model[0]), build, INPUT)
    assert (len(outcomes), set(outcomes.values())) == (17, {"ok"})
    assert not dist.is_initialized()
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_child_that_a_thread_forks_afterwards_has_no_group_to_free():
    for _ in range(2):
        check_transform(lambda model: double(model[0]), build, INPUT)
    child = multiprocessing.get_context("fork").Process(target=gc.collect, daemon=True)
    (thread := threading.Thread(target=child.start)).start()
    thread.join()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_changed_output_fails_if_it_should_be_kept():
    assert failures(double, keeps_output=True) == ("keeps output",)


def test_a_function_without_the_decorator_fails():
    assert failures(lambda model: model) == ("alone",)


def test_a_hook_that_closes_over_its_module_fails_when_copied():
    @contract(allow=["add_parameters"])
    def shift(module):
        module.shift = nn.Parameter(torch.zeros(2))
        module.register_forward_hook(lambda _, args, output: output + module.shift)

    assert failures(shift) == ("deepcopy", "torch.save")


def add_noise(module, args, output):
    return output + module.noise


def test_a_tensor_outside_the_state_dict_fails():
    @contract
    def noisy(module):
        module.noise = torch.randn(2)
        module.register_forward_hook(add_noise)

    assert failures(noisy) == ("state dict",)


def add_cached(module, args, output):
    return output + module.cache["bias"]


def test_a_cached_parameter_fails_only_with_fsdp():
    @contract
    def cached(module):
        module.cache = {"bias": module[2].bias}
        module.register_forward_hook(add_cached)

    names = failures(cached, compose_with=["fully_shard", "replicate"])
    assert names == ("before fully_shard", "after fully_shard")


def test_bad_arguments_are_named():
    with pytest.raises(ContractError, match="builds a new model"):
        check_transform(double, build(), INPUT)
    with pytest.raises(ContractError, match=r"unknown \['fsdp'\]"):
        check_transform(double, build, INPUT, compose_with=["fsdp"])
