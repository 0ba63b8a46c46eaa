"""Copies of this process that train stacks, where only weights go out and only sums come back.

Threads that run small models spend their time waiting for the interpreter's lock; processes do not.
"""

import logging
import mmap
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe

import numpy as np
import torch

from unalike.core.channels import MODEL
from unalike.core.params import Params
from unalike.engine.exchange import TRAIN, Call, Request
from unalike.engine.store import Loan
from unalike.engine.wire import Summed
from unalike.engine.worker import Worker


def can_fork(worker: Worker) -> bool:
    """Whether a client's training follows from the weights alone, on a system that forks safely."""
    stateless = not any(worker.assembly.filling(hook) for hook in ("send", "receive"))
    on_cpu = worker.setup.device.type == "cpu" and not torch.cuda.is_initialized()
    return sys.platform == "linux" and on_cpu and worker.only_sums and stateless


class Fork:
    """One such process. It ends with `close`, or as soon as it finds its parent gone."""

    def __init__(self, worker: Worker) -> None:
        self._weights = worker.setup.model.weights.map(_shared_like)
        self._pipe, theirs = Pipe()
        with warnings.catch_warnings():
            # Other threads are at rest, and the child takes none of their locks.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._id = os.fork()
        if not self._id:
            try:
                self._serve(worker, theirs)
            finally:
                os._exit(0)
        theirs.close()

    def train(self, request: Request, calls: Sequence[Call]) -> Summed | None:
        """What `Worker.train_summed` gives; None also if the process has failed."""
        self._fill(calls[0].message[MODEL.name])
        asked = [(request.round, call.client, call.visit) for call in calls]
        try:
            self._pipe.send_bytes(np.array(asked, np.int64).tobytes())
            numbers = np.frombuffer(self._pipe.recv_bytes())
        except (OSError, EOFError):
            return None
        if not len(numbers):
            return None
        rows, flops = numbers[1:].reshape(2, -1)
        change = self._weights.map(torch.clone)
        return Summed(change, float(numbers[0]), rows.astype(int).tolist(), flops.tolist())

    def close(self) -> None:
        os.kill(self._id, signal.SIGKILL)
        os.waitpid(self._id, 0)

    def _serve(self, worker: Worker, pipe: Connection) -> None:
        # Holding the parent's files would keep its run folder locked, and its pipes open.
        os.closerange(3, pipe.fileno())
        os.closerange(pipe.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        logging.disable()
        message = {MODEL.name: self._weights}
        while True:
            asked = np.frombuffer(pipe.recv_bytes(), np.int64).reshape(-1, 3).tolist()
            calls = [Call(client, message, visit=visit) for _, client, visit in asked]
            request = Request(task=TRAIN, round=asked[0][0], calls=calls, with_model=True)
            numbers, worker.store = [], Loan({}, {})
            if (summed := worker.train_summed(request, calls)) is not None:
                self._fill(summed.change)
                numbers = [summed.loss, *summed.rows, *summed.flops]
            pipe.send_bytes(np.array(numbers, np.float64).tobytes())

    def _fill(self, values: Params) -> None:
        for name, value in self._weights.items():
            value.copy_(values[name])


def _shared_like(tensor: torch.Tensor) -> torch.Tensor:
    memory = mmap.mmap(-1, max(tensor.nbytes, tensor.itemsize))
    return torch.frombuffer(memory, dtype=tensor.dtype)[: tensor.numel()].view(tensor.shape)
