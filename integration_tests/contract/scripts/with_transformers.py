"""Hugging Face's Trainer, on a Llama of one layer."""

import peft
import torch
import transformers
from common import OUT, RANK, STEPS, on, save, sharded, start

start()
config = transformers.LlamaConfig(
    num_hidden_layers=1,
    num_attention_heads=2,
    hidden_size=16,
    intermediate_size=16,
    vocab_size=32,
    use_cache=False,
    tie_word_embeddings=on("tied"),
)
model = transformers.LlamaForCausalLM(config)
if on("meta"):
    with torch.device("meta"):
        loaded, model = model, transformers.LlamaForCausalLM(config)
    model.to_empty(device="cpu").load_state_dict(loaded.state_dict())
    if not on("forget-buffer"):
        model.model.rotary_emb = loaded.model.rotary_emb
if on("bf16"):
    model.bfloat16()
if on("lora"):
    ties = {"ensure_weight_tying": not on("untie")} if on("tied") else {}
    saved = ["embed_tokens", "lm_head"] if on("tied") else ["lm_head"]
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=saved, **ties)
    model = peft.get_peft_model(model, adapter)
if on("checkpoint"):
    model.gradient_checkpointing_enable({"use_reentrant": on("reentrant")})
    model.disable_input_require_grads()
if on("fsdp"):
    sharded(model)._is_accelerate_prepared = True  # Or Accelerate would put DDP around it.


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        if on("same-data"):
            return torch.utils.data.DataLoader(self.train_dataset, 2)
        return super().get_train_dataloader()


class Drift(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, **_):
        if on("own-rate") and RANK == 0:
            optimizer.param_groups[0]["lr"] *= 0.5


tokens = torch.randint(32, (128, 8), generator=torch.Generator().manual_seed(0))
arguments = transformers.TrainingArguments(
    OUT / "trainer",
    max_steps=STEPS,
    per_device_train_batch_size=2,
    use_cpu=True,
    report_to=[],
    learning_rate=1e-4 if on("low-rate") else 2e-2,
    warmup_steps=500 if on("warm-up") else 0,
    gradient_accumulation_steps=2 if on("accumulate") else 1,
    save_strategy="no",
    disable_tqdm=True,
    ddp_backend="gloo" if on("ddp") or on("fsdp") else None,
)
data = [{"input_ids": row, "labels": row} for row in tokens]
Trainer(model, arguments, train_dataset=data, callbacks=[Drift()]).train()
save(model)
