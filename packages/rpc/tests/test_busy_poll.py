import itertools
import select
import socket

import pytest

from torchkeel.rpc._backends.socket import busy_poll


@pytest.mark.parametrize("miss", ["nothing comes", "another thread runs"])
def test_polling_grows_rare_while_it_misses_and_returns_once_it_pays(miss, monkeypatch):
    watch, clock, (near, far) = busy_poll.BusyPoll(), itertools.count(), socket.socketpair()

    poller = select.poll()
    poller.register(near, select.POLLIN)

    def polled(answered, disturbed):
        """The peer answers just as the polling begins, if at all."""
        readings = []

        def switches():
            if answered and not readings:
                far.send(b"!")
            readings.append(next(clock) if disturbed else 0)
            return readings[-1]

        monkeypatch.setattr(busy_poll, "_switches", switches)
        watch.wait(poller)
        if readings and answered:
            assert near.recv(2) == b"!"
        return bool(readings)

    with near, far:
        disturbed = miss == "another thread runs"
        assert 10 <= sum(polled(disturbed, disturbed) for _ in range(5000)) < 20
        assert all([polled(True, False) for _ in range(1500)][1024:])
        polled(False, False)
        assert polled(True, False)
