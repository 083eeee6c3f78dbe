"""The global generators of Python, numpy and torch, as one value."""

import random
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from torchkeel.state import _upstream
from torchkeel.state._errors import StateError
from torchkeel.state._values import derived_seed


class Rng(NamedTuple):
    python: Any
    numpy: Any
    torch: Any

    @classmethod
    def current(cls) -> "Rng":
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())

    @classmethod
    def seeded(cls, base_seed: int, worker: int = 0) -> "Rng":
        """As a loader seeds its workers."""
        numpy_seed = _upstream.worker_numpy_seed(base_seed, worker)
        return cls(
            random.Random(base_seed + worker).getstate(),
            np.random.RandomState(numpy_seed).get_state(legacy=False),
            torch.Generator().manual_seed(base_seed + worker).get_state(),
        )

    def derived(self, salt: int) -> "Rng":
        """Each generator seeded from its own state, so that ranks which agree on one still do."""
        seeds = (derived_seed(salt, zlib.crc32(repr(part).encode())) for part in self.pack())
        return Rng(*(Rng.seeded(seed)[index] for index, seed in enumerate(seeds)))

    def moved(self, old: "Rng", new: "Rng") -> "Rng":
        """With `new`'s state in each generator that is in `old`'s."""
        alike = (own == other for own, other in zip(self.pack(), old.pack(), strict=True))
        return Rng(*(new[index] if same else self[index] for index, same in enumerate(alike)))

    def swap_in(self) -> "Rng":
        """Make this the process's state, and return the one that it had."""
        before = Rng.current()
        if (name := before.numpy["bit_generator"]) != "MT19937":
            raise StateError(
                f"numpy's global generator should be its default, MT19937, found {name}",
                "use a numpy Generator of your own in place of set_bit_generator",
            )
        random.setstate(self.python)
        inner = self.numpy["state"]
        if isinstance(key := inner.get("key"), np.ndarray):
            inner = {**inner, "key": key.tolist()}  # numpy reads a list four times as fast.
        np.random.set_state({**self.numpy, "state": inner})
        torch.set_rng_state(self.torch)
        return before

    def pack(self) -> list[Any]:
        """As bytes, which cross from a worker far faster than tensors or lists of ints."""
        version, words, gauss = self.python
        twister = self.numpy["state"]
        return [
            [version, struct.pack(f"<{len(words)}I", *words), gauss],
            [
                twister["key"].astype("<u4").tobytes(),
                twister["pos"],
                self.numpy["has_gauss"],
                self.numpy["gauss"],
            ],
            self.torch.numpy().tobytes(),
        ]

    @classmethod
    def unpack(cls, packed: list[Any]) -> "Rng":
        try:
            (version, words, gauss), (key, pos, has_gauss, numpy_gauss), raw = packed
            numpy = {
                "bit_generator": "MT19937",
                "state": {"key": np.frombuffer(key, "<u4"), "pos": pos},
                "has_gauss": has_gauss,
                "gauss": numpy_gauss,
            }
            rng = cls(
                (version, tuple(np.frombuffer(words, "<u4").tolist()), gauss),
                numpy,
                torch.frombuffer(bytearray(raw), dtype=torch.uint8),
            )
            random.Random().setstate(rng.python)
            np.random.RandomState().set_state(rng.numpy)
            torch.Generator().set_state(rng.torch)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise StateError(f"a stream's rng is damaged ({error})", "save again") from None
        return rng
