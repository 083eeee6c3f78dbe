"""Where gradient clipping stands among backward, unscaling and the step."""

from collections.abc import Iterable

from torch import Tensor

# Scripts pass such a limit to measure the norm, and not to clip.
_MEASURING = 1e6
_PERHAPS_MEASURING = 1e3


class Clipping:
    """The sets hold the ids of parameters."""

    def __init__(self) -> None:
        self.backwards = 0
        self.scaled: set[int] = set()
        self.tightly: set[int] = set()
        """Those out of place whose limit is too low to be a way of measuring."""
        self._in_place: set[int] = set()
        self._out_of_place: set[int] = set()
        self._limits: dict[int, float] = {}
        self._stepped_after: dict[int, int] = {}

    @property
    def misplaced(self) -> set[int]:
        """Those that were clipped with no new gradient to clip, and never just before a step."""
        return self._out_of_place - self._in_place if self.backwards else set()

    def before_backward(self) -> None:
        self.backwards += 1
        self._limits.clear()

    def after_step(self, parameters: Iterable[Tensor]) -> None:
        for key in map(id, parameters):
            self._stepped_after[key] = self.backwards
            if self._limits.pop(key, None) is not None:
                self._in_place.add(key)

    def is_new(self, parameter: Tensor) -> bool:
        """Whether there has been a backward since its last step."""
        return self.backwards > self._stepped_after.get(id(parameter), 0)

    def clipped(self, parameters: list[Tensor], limit: float) -> None:
        if limit >= _MEASURING:
            return
        if new := [p for p in parameters if p.grad is not None and self.is_new(p)]:
            self._limits.update(dict.fromkeys(map(id, new), limit))
        else:
            self._out_of_place.update(map(id, parameters))
            if limit < _PERHAPS_MEASURING:
                self.tightly.update(map(id, parameters))

    def unscaling(self, parameters: Iterable[Tensor], scale: Tensor) -> None:
        if not self._limits or (factor := float(scale)) <= 1:
            return
        # torch's docs allow clipping scaled gradients, to a limit that is scaled too.
        least_scaled = max(factor / 100, min(factor, 16))
        for key in map(id, parameters):
            if self._limits.get(key, least_scaled) < least_scaled:
                self.scaled.add(key)
