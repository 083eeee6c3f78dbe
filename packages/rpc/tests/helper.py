"""Functions to call remotely. The workers share this module, so its state too."""

import threading
import time
import weakref

from torchkeel import rpc


def echo(value):
    return value


def whoami():
    return rpc.get_worker_info().name


def throw(error):
    raise error


def eventually(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited 60 s for {what}"
        time.sleep(0.005)


class Box:
    alive = weakref.WeakSet()

    def __init__(self, content=None):
        self.content = content
        self.gate = threading.Event()
        Box.alive.add(self)

    def get(self):
        return self.content

    def put(self, content):
        self.content = content

    def wait(self, result=None):
        assert self.gate.wait(60)
        return result

    def open(self):
        self.gate.set()
