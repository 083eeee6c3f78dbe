"""The audit flags exactly the set-ups that train wrongly or fail later."""

from collections import Counter

import pytest

from integration_tests.contract import setups
from integration_tests.harness import run_ranks

# An order of steps, what training it does, and the findings.
KNOWN = {
    "fsdp": ("right", []),
    "tp tie optimizer": ("right", []),
    "tie lora lora_layer freeze checkpoint_wrapper fsdp": ("right", []),
    "fsdp checkpoint": ("right", []),
    "compile fsdp": ("right", []),
    "replicate lora": ("right", []),
    "fsdp_blocks replicate": ("right", []),
    "freeze fsdp unfreeze": ("right", []),
    "optimizer ddp": ("right", []),
    "fsdp tie": ("right", []),
    "ddp fsdp": ("right", []),
    "tp fsdp": ("right", []),
    "tp ddp_on_mesh": ("right", []),
    "optimizer fsdp": ("wrong", ["stale-optimizer"]),
    "optimizer tp": ("wrong", ["stale-optimizer"]),
    "optimizer lora": ("wrong", ["not-in-optimizer"]),
    "fsdp lora": ("wrong", ["added-after-fsdp"]),
    "ddp lora_layer": ("wrong", ["added-after-ddp"]),
    "fsdp_blocks": ("wrong", ["root-not-sharded"]),
    "freeze ddp unfreeze": ("wrong", ["unfrozen-after-ddp"]),
    "tie tp": ("wrong", ["untied"]),
    "tie to_empty": ("wrong", ["untied"]),
    "checkpoint_wrapper tp": ("wrong", ["not-parallelized"]),
    "ddp freeze": ("fails", ["unused-by-ddp"]),
    "ddp tie": ("fails", ["unused-by-ddp"]),
    "tp lora": ("fails", ["added-after-tensor-parallel"]),
    "tp lora_layer": ("fails", ["added-after-tensor-parallel"]),
    "tp replicate": ("fails", ["tensor-parallel-in-replicate"]),
    "replicate fsdp": ("fails", ["nothing-to-replicate"]),
    "ddp weight_norm": ("fails", ["added-after-ddp", "unused-by-ddp"]),
    "checkpoint compile_aot": ("fails", ["checkpoint-inside-compile"]),
}
COMPILED = [
    ("compile_aot", "checkpoint"),
    ("checkpoint", "fsdp", "compile_aot"),
    ("checkpoint", "compile_aot", "fsdp"),
    ("checkpoint", "checkpoint_wrapper", "compile_aot"),
    ("checkpoint_wrapper", "compile_aot", "fsdp"),
    ("checkpoint_wrapper", "checkpoint", "compile"),
    ("checkpoint", "ddp", "compile_root"),
    ("fsdp", "compile_root"),
]
TWO_BY_TWO = [
    *(order for order in setups.longer(120, seed=2) if "tp" in order),
    *(("tp", *rest) for rest in [("fsdp",), ("tie", "fsdp"), ("fsdp", "tie"), ("ddp_on_mesh",)]),
    ("tp", "optimizer", "ddp_on_mesh"),
    ("tp", "replicate_on_mesh"),
    ("lora", "tp", "checkpoint_wrapper", "compile", "fsdp"),
    ("freeze", "tp", "checkpoint", "fsdp", "unfreeze"),
]


def test_known_orders_train_as_recorded_and_get_their_findings():
    results = run_ranks(setups.judge_all, 2, [order.split() for order in KNOWN], timeout=280)
    for rank in results:
        assert {" ".join(r.order): (r.truth, r.codes) for r in rank} == KNOWN


def check(orders, world_size, least_valid):
    results = run_ranks(setups.judge_all, world_size, orders, timeout=1700)
    assert [result for rank in results for result in rank if result.misjudged] == []
    truths = Counter(result.truth for result in results[0])
    print(dict(truths))
    assert truths.total() - truths["invalid"] >= least_valid
    assert truths["right"]
    assert truths["wrong"] + truths["fails"]
    # Without the plan, the one thing that can be missed is a plan that reached no block.
    for result in results[0]:
        assert set(result.codes) ^ set(result.codes_without_plan) <= {"not-parallelized"}
        assert result.codes or not result.codes_without_plan


def test_a_sample_of_longer_orders():
    check(setups.longer(8, seed=1), 2, 6)


@pytest.mark.trainers
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("orders", "world_size", "least_valid"),
    [
        pytest.param(setups.pairs(), 2, 170, id="pairs"),
        pytest.param(setups.pairs_with("to_empty", "weight_norm"), 2, 50, id="rare pairs"),
        pytest.param(COMPILED, 2, len(COMPILED), id="compiled"),
        pytest.param(setups.longer(150, seed=0), 2, 120, id="longer"),
        pytest.param(TWO_BY_TWO, 4, 25, id="2 by 2"),
    ],
)
def test_the_verdicts_match_training(orders, world_size, least_valid):
    check(orders, world_size, least_valid)
