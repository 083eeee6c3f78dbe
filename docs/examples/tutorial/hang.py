"""Runs train.py with a fault: in the first attempt, rank 1 hangs after step 4."""

import os
import time

import train
from transformers import TrainerCallback


class Hang(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if first_attempt and args.process_index == 1 and state.global_step == 4:
            time.sleep(3600)


train.main(callbacks=[Hang()])
