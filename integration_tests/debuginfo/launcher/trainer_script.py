"""A stock script for each trainer. In the first attempt, rank 1 never gets one of its samples."""

import os
import sys
import time
from pathlib import Path

import torch

name, folder = sys.argv[1], Path(sys.argv[2])


class Samples(torch.utils.data.Dataset):
    fetched = 0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.fetched += 1
        first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if first and os.environ["RANK"] == "1" and self.fetched == 16:
            time.sleep(3600)
        return {"x": torch.full((4,), index / 48)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def loader():
    return torch.utils.data.DataLoader(Samples(), batch_size=2, num_workers=1)


if name == "transformers":
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        report_to=[],
    )
    transformers.Trainer(Model(), arguments, train_dataset=Samples()).train()
elif name == "accelerate":
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader())
    for batch in batches:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    accelerator.end_training()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
    lightning.Trainer(default_root_dir=folder, max_epochs=1, **options).fit(Module(), loader())
