"""Lightning, which runs the forward, `zero_grad` and the backward inside `optimizer.step`."""

import lightning
import torch
from common import STEPS, WORLD, mlp, on, samples, save, start
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.front, self.net = nn.Linear(4, 4), mlp()
        self.average = torch.optim.swa_utils.AveragedModel(self.net) if on("ema") else None
        self.automatic_optimization = not on("manual")
        self.front.requires_grad_(not on("unfreeze"))

    def configure_model(self):
        if on("fsdp"):
            from torch.distributed.fsdp import fully_shard

            for module in (self.front, self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        self.front.requires_grad_(True)

    def loss(self, x, y):
        hidden = self.front(x)
        return (self.net(hidden.detach() if on("detach") else hidden) - y).square().mean()

    def training_step(self, batch):
        if not on("manual"):
            return self.loss(*batch)
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                if not on("no-zero"):
                    optimizer.zero_grad()
                self.manual_backward(self.loss(*batch))
                optimizer.step()
        return None

    def validation_step(self, batch):
        return self.average(batch[0]) if self.average else self.loss(*batch)

    def on_train_batch_end(self, *_):
        if self.average:
            self.average.update_parameters(self.net)

    def on_train_end(self):
        save(self, leave=False)

    def configure_optimizers(self):
        rate = 1e-4 if on("low-rate") else 5e-2 * (1 + self.global_rank * on("own-rate"))
        if on("manual"):
            return [torch.optim.AdamW(part.parameters(), rate) for part in (self.front, self.net)]
        return torch.optim.AdamW(self.parameters(), rate)


if __name__ == "__main__":
    start()
    strategy = "auto"
    if on("fsdp"):
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(WORLD, 1)
    for name in ("ddp", "ddp_spawn"):
        strategy = name if on(name) else strategy
    if on("ddp") and on("manual"):
        strategy = "ddp_find_unused_parameters_true"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2 if strategy != "auto" else 1,
        strategy=strategy,
        max_epochs=1,
        limit_train_batches=STEPS * 2,
        limit_val_batches=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        precision="bf16-true" if on("bf16") else "32-true",
        accumulate_grad_batches=2 if on("accumulate") else 1,
        gradient_clip_val=0.05 if on("clip") else None,
        use_distributed_sampler=not on("same-data"),
    )
    trainer.fit(Regression(), *(torch.utils.data.DataLoader(samples(256), 8) for _ in range(2)))
