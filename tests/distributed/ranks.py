"""Runs a function on every rank of a gloo job on loopback.

Ranks are forked from one server that has done the slow imports, and serve many tests each.
"""

import atexit
import contextlib
import datetime
import faulthandler
import functools
import importlib.util
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

# Longer than any build. A test that hangs fails after this many seconds.
PATIENCE = 600
# After one rank has failed, the others have this long to say what they saw.
GRACE = 5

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
            arguments = (rank, size, self._folder.name, environment, theirs)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, function, *args, patience=PATIENCE):
        """For each rank, "returned", "raised", "died" or "hung", with its value or traceback."""
        self._send(function, args)
        outcomes = self._collect({}, patience)
        print(self._report(outcomes))  # which pytest shows if the test fails
        return outcomes

    def run(self, function, *args):
        """What each rank returns. Fails as soon as one of them does."""
        self._send(function, args)
        found = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in found]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            found |= {pipe: _receive(pipe) for pipe in ready}
            if not ready or any(kind != "returned" for kind, _ in found.values()):
                pytest.fail(self._report(self._collect(found, GRACE)), pytrace=False)
        return [found[pipe][1] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def _send(self, function, args):
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # its rank is then reported as dead
                pipe.send((function, args))

    def _collect(self, found, patience):
        deadline = time.monotonic() + patience
        for pipe in self._pipes:
            if pipe not in found and pipe.poll(max(deadline - time.monotonic(), 0)):
                found[pipe] = _receive(pipe)
        return [found.get(pipe, ("hung", None)) for pipe in self._pipes]

    def _report(self, outcomes):
        """Each rank's outcome, exit status and output. One that hung is ended, for its stacks."""
        lines = []
        for rank, (process, (kind, value)) in enumerate(
            zip(self._processes, outcomes, strict=True)
        ):
            if kind == "hung" and process.is_alive():
                process.terminate()
            if kind in ("hung", "died"):
                process.join(30)
            status = "running" if process.exitcode is None else f"exit status {process.exitcode}"
            log = Path(self._folder.name, f"{rank}.log")
            output = log.read_text(errors="replace")[-6000:] if log.exists() else ""
            lines += [
                f"--- rank {rank} {kind}, {status}",
                value if kind == "raised" else "",
                output,
            ]
        return "\n".join(filter(None, lines))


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


def _serve(rank, size, folder, environment, pipe):
    with Path(folder, f"{rank}.log").open("w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    os.environ.update(environment, LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=2 * PATIENCE)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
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
