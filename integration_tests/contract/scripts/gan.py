"""Two optimizers that take turns. The generator's backward adds to the critic's old gradients."""

import torch
from common import RANK, STEPS, mlp, on, samples, save, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

start()
generator, critic = nn.Linear(3, 4), mlp()
if on("ddp"):
    generator, critic = DDP(generator), DDP(critic)
for_generator, for_critic = (torch.optim.Adam(m.parameters(), 1e-2) for m in (generator, critic))
for real, _ in torch.utils.data.DataLoader(samples(8 * STEPS, RANK), 8):
    fake = generator(torch.randn(8, 3))
    if not on("no-zero"):
        for_critic.zero_grad()
    scores = critic(torch.cat([real, fake.detach()]))
    (scores[8:].sigmoid() - scores[:8].sigmoid()).mean().backward()
    for_critic.step()
    if not on("slow-generator"):
        for_generator.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()
save(generator, critic)
