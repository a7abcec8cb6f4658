"""Runs a function on every rank of a gloo job on loopback.

Ranks are forked from one server that has done the slow imports, and serve many tests each.
"""

import atexit
import datetime
import functools
import importlib.util
import multiprocessing.connection
import os
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

# Longer than any build. A test that hangs fails after this many seconds.
PATIENCE = 600

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "tbegen.distributed", "tbegen.compat.torchrec"])
_jobs = {}


class Job:
    def __init__(self, size, **environment):
        self._folder = tempfile.TemporaryDirectory(prefix="tbegen-ranks-")
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **environment}
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, f"{self._folder.name}/store", environment, theirs)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, function, *args, patience=PATIENCE):
        """For each rank, "returned", "raised", "died" or "hung", with its value or traceback."""
        self._send(function, args)
        deadline = time.monotonic() + patience
        return [
            _receive(pipe) if pipe.poll(max(deadline - time.monotonic(), 0)) else ("hung", None)
            for pipe in self._pipes
        ]

    def run(self, function, *args):
        """What each rank returns. Fails as soon as one of them does."""
        self._send(function, args)
        values = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in values]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            assert ready, "the ranks hang"
            for pipe in ready:
                outcome, values[pipe] = _receive(pipe)
                if outcome != "returned":
                    message = f"rank {self._pipes.index(pipe)} {outcome}:\n{values[pipe]}"
                    pytest.fail(message, pytrace=False)
        return [values[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def _send(self, function, args):
        for pipe in self._pipes:
            pipe.send((function, args))


def on_ranks(size, function, *args):
    if size not in _jobs:
        _jobs[size] = Job(size)
    try:
        return _jobs[size].run(function, *args)
    except BaseException:
        _jobs.pop(size).close()  # the others may be left in a collective
        raise


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def backend_name(backend):
    """The `backend` keyword for the fixture of that name."""
    if backend.device != "cpu":
        pytest.skip("the ranks talk over gloo, on CPU tensors")
    return backend.keywords["backend"]


def require_peer(name):
    """Without importing it, which only the ranks need to do."""
    if importlib.util.find_spec(name) is None:
        stop = pytest.fail if os.environ.get("TBEGEN_TEST_NO_SKIP") else pytest.skip
        stop(f"needs {name}, which `make test` installs")


def _receive(pipe):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return "died", None


def _serve(rank, size, store, environment, pipe):
    os.environ.update(environment, LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=2 * PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while (task := _receive(pipe))[0] != "died":
        function, args = task
        torch.manual_seed(0)
        try:
            pipe.send(("returned", function(*args)))
        except BaseException:
            pipe.send(("raised", traceback.format_exc()))


@atexit.register
def _close_jobs():
    while _jobs:
        _jobs.popitem()[1].close()
