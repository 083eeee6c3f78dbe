"""Real PEFT on a Hugging Face GPT-2, with random weights."""

import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from integration_tests.harness import run_ranks
from torchkeel.contract import (
    ContractError,
    assert_ranks_agree,
    audit,
    canonical_state_dict,
    contract,
    fully_shard,
    replicate,
    snapshot,
)

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

# Each order, and its findings. It must train as one process does exactly when there are none.
ORDERS = {
    "peft fsdp optimizer": [],
    "peft ddp optimizer": [],
    "peft optimizer ddp": [],
    "replicate peft optimizer": [],
    "checked fsdp optimizer": [],
    "peft optimizer fsdp": ["stale-optimizer"],
    "fsdp peft optimizer": ["added-after-fsdp"],
    "ddp peft optimizer": ["added-after-ddp"],
    "optimizer peft ddp": ["not-in-optimizer"],
    "peft untie ddp optimizer": ["untied"],
}


def config():
    import peft

    return peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)


@contract(
    allow=["add_modules", "add_parameters", "remove_parameters", "requires_grad"], name="peft"
)
def inject(model):
    import peft

    peft.inject_adapter_in_model(config(), model)


def build(order, mesh):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    drops = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **drops))
    before = snapshot(gpt)
    for step in order:
        torch.manual_seed(1)
        if step == "peft":
            adapted = peft.get_peft_model(gpt, config())
            model = adapted if model is gpt else model
        elif step == "checked":
            inject(gpt)
        elif step == "untie":
            gpt.lm_head.weight = torch.nn.Parameter(gpt.lm_head.weight.detach().clone())
        elif step == "fsdp":
            for module in (*gpt.transformer.h, model):
                fully_shard(module, mesh=mesh)
        elif step == "ddp":
            model = DDP(model)
        elif step == "replicate":
            replicate(gpt)
        else:
            optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=5.0)
    return model, optimizer, before


def train(model, optimizer, part, parts):
    *batches, probe = torch.randint(32, (4, 4, 8), generator=torch.Generator().manual_seed(0))
    for batch in batches:
        tokens = batch.chunk(parts)[part]
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(input_ids=probe).logits.detach()


def body(rank):
    warnings.simplefilter("ignore")
    mesh = init_device_mesh("cpu", (2,))
    expected = train(*build(["peft", "optimizer"], None)[:2], 0, 1)
    results = {}
    for order in ORDERS:
        model, optimizer, before = build(order.split(), mesh)
        codes = [finding.code for finding in audit(model, optimizer, before=before).findings]
        assert_ranks_agree(model, values=True)
        right = torch.allclose(train(model, optimizer, rank.index, 2), expected, atol=1e-5)
        results[order] = codes, right
        if any(code.startswith("added") for code in codes):
            with pytest.raises(ContractError, match=r"lora_A.* differ between rank 0 and rank 1"):
                assert_ranks_agree(model, values=True)
    with pytest.raises(ContractError, match="apply peft before fully_shard"):
        inject(build(["fsdp", "optimizer"], mesh)[0])
    wrapped, plain = (build(["peft", *ddp, "optimizer"], mesh)[0] for ddp in (["ddp"], []))
    assert list(canonical_state_dict(wrapped)) == list(plain.state_dict())
    return results


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved", [["lm_head"], ["wte", "lm_head"]])
@pytest.mark.parametrize("ensure", [False, True])
def test_modules_to_save_is_untied_exactly_when_the_layers_in_use_are(saved, ensure):
    import peft

    model, _, before = build(["optimizer"], None)
    options = {"modules_to_save": saved, "ensure_weight_tying": ensure}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], **options))
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    is_tied = layers[0].weight is layers[1].weight
    assert ensure or not is_tied
    for report in (audit(model), audit(model, before=before)):
        assert [finding.code for finding in report.findings] == ([] if is_tied else ["untied"])


def test_the_audits_verdicts_match_training_with_peft():
    expected = {order: (codes, not codes) for order, codes in ORDERS.items()}
    assert run_ranks(body, 2, timeout=800, env={"HF_HUB_OFFLINE": "1"}) == [expected] * 2
