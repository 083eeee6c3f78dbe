"""An inference service on three processes: gateway -> encoder -> decoder, over torchkeel.rpc.

    torchrun --standalone --nproc-per-node=3 service.py

The gateway says once which request is running. No call passes it on, yet an operator on the last
hop reads the request's id, and gives up on a request that is past its deadline.
"""

import asyncio
import logging
import os
import time

import torch

from torchkeel import debuginfo, rpc
from torchkeel.debuginfo import INFERENCE_CONTEXT, InferenceContext

WORKERS = ["gateway", "encoder", "decoder"]
SECONDS_PER_TOKEN = 0.01
log = logging.getLogger("service")


class DeadlineError(Exception):
    pass


@torch.library.custom_op("service::decode", mutates_args=())
def decode(state: torch.Tensor, tokens: int) -> torch.Tensor:
    request = INFERENCE_CONTEXT.get()
    for token in range(tokens):
        if request.expired():
            raise DeadlineError(f"{request.request_id} gave up after {token} of {tokens} tokens")
        time.sleep(SECONDS_PER_TOKEN)  # The model's work.
        state = state + 1
    log.info("decoded %d tokens", tokens)
    return state.clone()


def on_decoder(state, tokens):
    return decode(state, tokens)


def on_encoder(prompt, tokens):
    state = torch.tensor([float(len(prompt))])
    return rpc.rpc_sync("decoder", on_decoder, (state, tokens))


async def handle(request_id, prompt, tokens, seconds):
    request = InferenceContext(request_id, "toy", "1", deadline=time.monotonic() + seconds)
    with INFERENCE_CONTEXT.scope(request):
        try:
            result = await rpc.rpc_async("encoder", on_encoder, (prompt, tokens))
        except DeadlineError:
            return f"{request_id}: past its deadline"
        return f"{request_id}: {result.item():.0f}"


async def gateway():
    # Every third request asks for far more than its deadline allows.
    requests = [
        handle(f"r{number}", "x" * number, *((10_000, 0.2) if number % 3 == 2 else (5, 60)))
        for number in range(9)
    ]
    print("\n".join(await asyncio.gather(*requests)), flush=True)


def main():
    rank = int(os.environ["RANK"])
    handler = logging.StreamHandler()
    handler.addFilter(debuginfo.LogFilter())
    handler.setFormatter(logging.Formatter(f"{WORKERS[rank]}: %(message)s (%(debuginfo)s)"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)

    rpc.init_rpc(WORKERS[rank], rank=rank, world_size=3)
    if rank == 0:
        asyncio.run(gateway())
    rpc.shutdown()


if __name__ == "__main__":
    main()
