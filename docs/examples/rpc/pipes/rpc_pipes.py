"""A backend for one host, over `multiprocessing.connection`."""

import contextlib
import os
import queue
import socket
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener

from torchkeel import rpc

BROKEN = (OSError, EOFError, AuthenticationError)


class PipesBackend(rpc.Backend):
    survives_lost_peer = adds_peers = True

    def __init__(self, config):
        super().__init__(config)
        # Both ends prove that they have the key. The socket lies in a folder of the user's own.
        self.listener = Listener(family="AF_UNIX", backlog=128, authkey=config.key)
        self.outboxes, self.writers, self.incoming = {}, [], set()
        self.lock, self.closed = threading.Lock(), False
        self.acceptor = start(self.accept)

    def address(self):
        return self.listener.address

    def send(self, peer, message):
        with self.lock:
            if peer not in self.outboxes:
                self.outboxes[peer] = queue.SimpleQueue()
                self.writers.append(start(self.write, peer, self.outboxes[peer]))
        # Copy now, since the caller may change its tensors. A thread waits for the peer.
        self.outboxes[peer].put([bytes(part) for part in message])

    def write(self, peer, outbox):
        try:
            with Client(peer.address, "AF_UNIX", self.config.key) as connection:
                connection.send(self.config.incarnation)
                while message := outbox.get():
                    connection.send(message)
        except BROKEN as error:
            self.config.inbox.lost(peer.incarnation, f"writing to it failed: {error!r}")

    def accept(self):
        while not self.closed:
            with contextlib.suppress(*BROKEN):
                connection = self.listener.accept()
                self.incoming.add(connection)
                start(self.read, connection)

    def read(self, connection):
        sender = None
        with contextlib.suppress(*BROKEN):
            sender = connection.recv()
            while True:
                self.config.inbox.deliver(connection.recv())
        with self.lock:
            self.incoming.discard(connection)
            connection.close()
        self.config.inbox.lost(sender, "its connection closed")

    def remove_peer(self, peer):
        if outbox := self.outboxes.get(peer):
            outbox.put(None)

    def close(self):
        self.closed = True
        for peer in list(self.outboxes):
            self.remove_peer(peer)
        for writer in self.writers:
            writer.join(1)
        with socket.socket(socket.AF_UNIX) as knock:  # Wakes `accept`.
            knock.connect(self.address())
        self.acceptor.join(1)
        self.listener.close()
        with self.lock:
            for connection in self.incoming:  # Wakes its reader.
                with socket.socket(fileno=os.dup(connection.fileno())) as same:
                    same.shutdown(socket.SHUT_RDWR)


def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
