"""Whole training scripts under `torchkeel-contract run`, each beside its healthy twin."""

import pytest

from integration_tests.contract.jobs import SCRIPTS, Job, run_jobs

# For each script: a healthy set of flags, and the faults that are planted in it, with their codes.
PLAIN = {
    "": {"no-zero": "gradients-not-cleared", "left-out": "not-in-optimizer"},
    "accumulate keep-zeros": {"no-zero": "gradients-not-cleared"},
    "zero-data subclass measure": {},
    "overwrite": {},
    "teacher ema": {},
    "experts": {},
    "batch-norm sgd": {},
    "lora warm-up": {"reentrant": "no-gradient"},
    "bf16": {"low-rate": "never-updated"},
    "bf16 warm-up fused": {"low-rate": "never-updated"},
    "clip sgd": {"late": "clipped-after-step", "no-zero": "gradients-not-cleared"},
    "clip by-value": {"late": "clipped-after-step", "no-zero": "gradients-not-cleared"},
    "scaler clip overflow sgd": {"scaled": "clipped-before-unscale"},
    "scaler clip overflow fused": {"scaled": "clipped-before-unscale"},
    "scaler": {"no-zero": "gradients-not-cleared"},
    "meta": {"forget-buffer": "uninitialized", "forget-weight": "uninitialized"},
    "meta batch-norm bf16": {"forget-statistics": "uninitialized"},
    "compile clip": {"no-zero": "gradients-not-cleared", "late": "clipped-after-step"},
    "ddp": {
        "same-data": "same-batches",
        "bypass": "replicas-differ",
        "own-rate": "replicas-differ",
        "no-zero": "gradients-not-cleared",
    },
    "ddp own-seed": {"reinitialize": "replicas-differ"},
    "ddp accumulate experts": {},
    "ddp same-data one-batch": {},
    "ddp local-sgd": {},
    "ddp zero": {},
    "ddp compile": {"same-data": "same-batches"},
    "ddp bf16 warm-up": {"low-rate": "never-updated"},
    "by-hand 2": {"own-seed": "replicas-differ"},
    "fsdp": {
        "same-data": "same-batches",
        "no-zero": "gradients-not-cleared",
        "stale": "stale-optimizer",
    },
    "fsdp lora accumulate keep-zeros": {"reentrant": "no-gradient"},
    "fsdp clip": {"late": "clipped-after-step"},
    "fsdp meta resume": {"forget-buffer": "uninitialized", "forget-weight": "uninitialized"},
    "fsdp bf16 warm-up": {"low-rate": "never-updated"},
    "fsdp hybrid": {"own-seed": "replicas-differ", "same-data": "same-batches"},
    "tensor-parallel 2": {"own-rate": "replicas-differ"},
    "tensor-parallel fsdp 4": {"same-data": "same-batches"},
}
GAN = {"": {"no-zero": "gradients-not-cleared"}, "slow-generator": {}, "ddp": {}}
UNUSUAL = {
    "in-backward": {},
    "lbfgs": {"no-zero": "gradients-not-cleared"},
    "sam": {},
    "penalty": {"no-zero": "gradients-not-cleared"},
    "scripted": {"no-zero": "gradients-not-cleared"},
    "tensors": {"no-zero": "gradients-not-cleared"},
    "masters": {},
    "selective-checkpoint ddp": {"same-data": "same-batches"},
    "bucket-view ddp": {"no-zero": "gradients-not-cleared"},
    "replicate 2": {"same-data": "same-batches", "no-zero": "gradients-not-cleared"},
    "compiled-step ddp": {"no-zero": "gradients-not-cleared"},
    "compiled-blocks fsdp": {"same-data": "same-batches"},
    "mixed-precision fsdp": {"no-zero": "gradients-not-cleared"},
    "ignored fsdp": {"add": "added-after-fsdp"},
    "split same-data fsdp": {"same-rows": "same-batches"},
    "noisy same-data 2": {"own-scale": "replicas-differ"},
    "uneven ddp": {},
    "pipeline 2": {"no-zero": "gradients-not-cleared"},
}
TRANSFORMERS = {
    "accumulate warm-up": {},
    "bf16 warm-up": {"low-rate": "never-updated"},
    "lora checkpoint": {"reentrant": "no-gradient"},
    "lora tied": {"untie": "untied"},
    "meta": {"forget-buffer": "uninitialized"},
    "ddp accumulate": {"same-data": "same-batches", "own-rate": "replicas-differ"},
    "fsdp": {"same-data": "same-batches"},
}
LIGHTNING = {
    "accumulate clip": {"detach": "no-gradient"},
    "ema": {},
    "fsdp": {"detach": "no-gradient"},
    "manual": {"no-zero": "gradients-not-cleared"},
    "manual ddp": {"own-rate": "replicas-differ", "same-data": "same-batches"},
    "bf16": {"low-rate": "never-updated"},
    "ddp": {"same-data": "same-batches", "unfreeze": "unfrozen-after-ddp replicas-differ"},
}
ACCELERATE = {
    "accumulate clip": {"late": "clipped-after-step", "no-zero": "gradients-not-cleared"},
    "": {"stale": "stale-optimizer"},
    "ddp accumulate": {"same-data": "same-batches", "bypass": "replicas-differ"},
    "fsdp accumulate clip": {"same-data": "same-batches", "late": "clipped-after-step"},
}
PARALLEL = ["torch.distributed.fsdp", "torch.distributed.tensor.parallel"]


def job(script, flags, options=()):
    flags = tuple(flags.split())
    ranks = [int(flag) for flag in flags if flag.isdigit()]
    ranks = ranks[0] if ranks else 2 if {"ddp", "fsdp"} & set(flags) else 1
    # Lightning would start ranks of its own, unless a launcher has.
    launched = (("TORCHELASTIC_RUN_ID", "test"),) if ranks > 1 else ()
    return Job(SCRIPTS / f"{script}.py", flags, ranks, options, launched)


def check(script, table, imports):
    jobs = [job(script, healthy, options) for healthy in table for options in (None, ())]
    jobs += [job(script, f"{healthy} {fault}") for healthy in table for fault in table[healthy]]
    results = run_jobs(jobs, imports, timeout=1700)
    wrong = []
    for healthy, faults in table.items():
        plain = results[job(script, healthy, None)]
        assert plain.states, plain.outputs
        for fault, codes in {"": "", **faults}.items():
            result = results[job(script, f"{healthy} {fault}")]
            found = (
                set(result.findings),
                result.codes[0],
                any(result.codes[1:]),
                result.report["steps"],
                result.states == plain.states,
                sum(output.count(" optimizer steps") for output in result.outputs),
                "watch failed" in result.unchecked,
            )
            if found != (set(codes.split()), int(bool(fault)), False, 6, not fault, 1, False):
                wrong.append(f"{healthy} + {fault}: {found}\n{''.join(result.outputs)}")
    assert not wrong, "\n".join(wrong)


def test_a_sample_of_faults_is_caught_and_their_twins_are_neither_flagged_nor_changed():
    check("plain", {flags: PLAIN[flags] for flags in ("meta", "ddp")}, [])


@pytest.mark.trainers
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("script", "table", "imports"),
    [
        pytest.param("plain", PLAIN, PARALLEL, id="plain"),
        pytest.param("unusual", UNUSUAL, [*PARALLEL, "torch.distributed.pipelining"], id="unusual"),
        pytest.param("gan", GAN, [], id="gan"),
        pytest.param(
            "with_transformers",
            TRANSFORMERS,
            ["peft", "transformers:Trainer", "transformers:LlamaForCausalLM"],
            id="transformers",
        ),
        pytest.param("with_lightning", LIGHTNING, ["lightning"], id="lightning"),
        pytest.param(
            "with_accelerate",
            ACCELERATE,
            ["accelerate", "transformers:PreTrainedModel", "peft"],
            id="accelerate",
        ),
    ],
)
def test_each_fault_is_caught_and_each_twin_is_neither_flagged_nor_changed(script, table, imports):
    check(script, table, imports)
