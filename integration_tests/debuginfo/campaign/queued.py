"""A backend that queues as NCCL does, for machines with no GPU. It moves no data.

These are its assumptions, and test_nccl.py checks each of them on a card:

1. A collective is counted, and returns at once. Sends and receives return too, and are not counted.
2. The device works through its queue in order. An operation completes once every member has reached
   one of the same kind and size, and otherwise never.
3. Reading from the device blocks until its queue is empty, on whatever line does so.
4. The flight recorder gives each group's last queued and completed number, with sends numbered on
   their own, and lists each operation with its sizes and stack.
5. After the group's timeout, a thread of C++ code aborts the rank that waits.

A full queue blocks the next launch. That this can hold the GIL is read from Inductor's source, and
is not checked.
"""

import ctypes
import json
import pickle
import queue
import sys
import threading
import time
import traceback
import zlib

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

NAME = "queued"
DEPTH = 24
DTYPES = {torch.float32: "Float", torch.float64: "Double", torch.int64: "Long"}


class Device:
    def __init__(self):
        self.entries, self.status = [], {}
        self.launches_hold_the_gil = False
        self._queue = queue.SimpleQueue()
        for target in (self._run, self._watch):
            threading.Thread(target=target, daemon=True).start()

    def launch(self, kernel):
        if self._queue.qsize() >= DEPTH:
            caught_up = self.synchronizer()
            try:
                caught_up(timeout=1 if self.launches_hold_the_gil else None)
            except queue.Empty:
                ctypes.PyDLL(None).sleep(3600)
        self._queue.put(kernel)

    def synchronizer(self):
        """A function in C that returns once the device has caught up, as `float(loss)` does."""
        done = queue.SimpleQueue()
        self._queue.put(lambda: done.put(None))
        return done.get

    def _run(self):
        while True:
            self._queue.get()()

    def _watch(self):
        while True:
            time.sleep(0.1)
            oldest = next((e for e in self.entries[-4 * DEPTH :] if not e["retired"]), None)
            if oldest and time.time() > oldest["deadline"]:
                libc = ctypes.CDLL(None)
                libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
                return

    def dump(self, with_entries=True, *_):
        fields = ("last_enqueued_collective", "last_completed_collective")
        status = {str(key): dict(zip(fields, of, strict=True)) for key, of in self.status.items()}
        return {"pg_status": status, **({"entries": self.entries[-2000:]} if with_entries else {})}


device = None


class Group(dist.ProcessGroup):
    def __init__(self, options, _):
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description = options.group_id, "undefined"
        self._options = options
        self._wire = None
        self._numbers = {False: 0, True: 0}
        self._id = len(GROUPS)
        GROUPS.append(self)

    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)

    def getBackendName(self):
        return NAME

    def getGroupName(self):
        return self._name

    def setGroupName(self, name):
        self._name = name

    def setGroupDesc(self, description):
        self._description = description

    def _get_sequence_number_for_group(self):
        return self._numbers[False]

    def _enqueue(self, name, tensors, result, peer=None):
        is_p2p = peer is not None
        number = self._numbers[is_p2p] = self._numbers[is_p2p] + 1
        frames = traceback.walk_stack(sys._getframe(2))
        entry = {
            "pg_id": self._id,
            "process_group": (self._name, self._description),
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": self._numbers[False],
            "p2p_seq_id": self._numbers[True],
            "is_p2p": is_p2p,
            "input_sizes": [list(tensor.shape) for tensor in tensors],
            "input_dtypes": [DTYPES.get(tensor.dtype, "Other") for tensor in tensors],
            "frames": [
                {"name": f.f_code.co_name, "filename": f.f_code.co_filename, "line": line}
                for f, line in frames
            ],
            "state": "scheduled",
            "retired": False,
            "deadline": time.time() + self._options.timeout.total_seconds(),
        }
        status = device.status.setdefault(self._id, [-1, -1])

        def kernel():
            if not self._meet(entry, peer):
                threading.Event().wait()
            entry.update(state="completed", retired=True)
            status[1] = number

        device.launch(kernel)
        device.entries.append(entry)
        status[0] = number
        future = torch.futures.Future()
        future.set_result(result)
        return _create_work_from_future(future)

    def _meet(self, entry, peer):
        """Whether the peers came with a matching operation. gloo carries only that news."""
        kind = entry["profiling_name"].removesuffix("_barrier")
        text = repr((kind, entry["input_sizes"], entry["input_dtypes"]))
        mine = torch.tensor([zlib.crc32(text.encode())])
        theirs = [mine.clone() for _ in range(self.size())]
        try:
            if self._wire is None:
                self._wire = dist.ProcessGroupGloo(self._options.store, self.rank(), self.size())
            if peer is None:
                work = self._wire.allgather([theirs], [mine])
            else:
                work = (self._wire.send if "send" in kind else self._wire.recv)([mine], peer, 0)
            block = work.wait  # By another name, so that the record cannot read it off the stack.
            block()
        except RuntimeError:
            return False
        return peer is not None or all(torch.equal(mine, other) for other in theirs)

    def allreduce(self, tensors, opts=None):
        return self._enqueue("all_reduce", tensors, tensors)

    def barrier(self, opts=None):
        work = self._enqueue("all_reduce_barrier", [torch.ones(1)], [])
        caught_up = device.synchronizer()
        caught_up()
        return work

    def broadcast(self, tensors, opts=None):
        return self._enqueue("broadcast", tensors, tensors)

    def allgather(self, outputs, inputs, opts=None):
        for output in outputs[0]:
            output.copy_(inputs[0])
        return self._enqueue("all_gather", inputs, outputs[0])

    def _allgather_base(self, output, tensor, opts=None):
        output.view(self.size(), -1).copy_(tensor.clone().view(1, -1))
        return self._enqueue("_all_gather_base", [tensor], [output])

    def _reduce_scatter_base(self, output, tensor, opts=None):
        output.view(-1).copy_(tensor.view(self.size(), -1)[self.rank()])
        return self._enqueue("_reduce_scatter_base", [tensor], [output])

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base

    def send(self, tensors, peer, tag):
        return self._enqueue(f"send {self.rank()}->{peer}", tensors, tensors, peer)

    def recv(self, tensors, peer, tag):
        return self._enqueue(f"recv {self.rank()}<-{peer}", tensors, tensors, peer)


GROUPS = []


def install():
    """Register the backend, and let it answer in place of NCCL's flight recorder."""
    global device
    device = Device()
    c10d = torch._C._distributed_c10d
    c10d._dump_nccl_trace = lambda *args: pickle.dumps(device.dump(*args))
    c10d._dump_nccl_trace_json = lambda *args: json.dumps(device.dump(*args)).encode()
    dist.Backend.register_backend(NAME, Group, extended_api=True, devices=["cpu"])
    return device
