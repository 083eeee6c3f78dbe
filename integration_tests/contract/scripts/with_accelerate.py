"""A loop under Accelerate."""

import accelerate
import torch
from common import STEPS, mlp, on, samples, save, sharded, start

start()
accumulation = 2 if on("accumulate") else 1
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
model = sharded(mlp()) if on("fsdp") else mlp()
optimizer = torch.optim.SGD(model.parameters(), 5e-2)
if on("stale"):
    model[-1] = torch.nn.Linear(8, 2)
loader = torch.utils.data.DataLoader(samples(16 * STEPS * accumulation), 8)
model = model if on("fsdp") else accelerator.prepare(model)
optimizer, own_part = accelerator.prepare(optimizer, loader)
forward = accelerator.unwrap_model(model) if on("bypass") else model
for x, y in loader if on("same-data") else own_part:
    with accelerator.accumulate(model):
        accelerator.backward((forward(x) - y).square().mean())
        if on("clip") and not on("late") and accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        if not on("no-zero"):
            optimizer.zero_grad()
        if on("late"):
            accelerator.clip_grad_norm_(model.parameters(), 0.05)
save(model)
