"""Cut the time of a job into spans: training, starting, waiting, hung and restarting."""

import time


class Timeline:
    def __init__(self) -> None:
        self._kind, self._since = "starting", time.time()
        self._paused_at: float | None = None
        self._spans: list[tuple[str, float, float]] = []

    def enter(self, kind: str, at: float | None = None) -> None:
        at = max(self._since, time.time() if at is None else at)
        if at > self._since:
            self._spans.append((self._kind, round(self._since, 3), round(at, 3)))
        self._kind, self._since = kind, at

    def observe(self, stepped: bool, pause: float) -> None:
        """What a pause was is known only when it ends."""
        if pause:
            self._paused_at = self._paused_at or time.time() - pause
            return
        self.end_the_pause("waiting" if self._kind == "training" else self._kind)
        if stepped and self._kind == "starting":
            self.enter("training")

    def end_the_pause(self, kind: str) -> None:
        if self._paused_at is not None:
            around = self._kind
            self.enter(kind, self._paused_at)
            self.enter(around)
            self._paused_at = None

    def take(self) -> list[tuple[str, float, float]]:
        self.enter(self._kind, self._paused_at)
        spans, self._spans = self._spans, []
        return spans
