"""A process that times cases. A GPU fault or a failed capture spoils the process that meets it."""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Collection, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from tbegen.benchmark import options, timing
from tbegen.benchmark.gpu.config import Config
from tbegen.benchmark.gpu.race import Part, Race, Report

_START_SECONDS = 300


class Failure(Exception):
    def __init__(self, part: Part | None, cause: str) -> None:
        super().__init__(cause)
        self.part = part


class Worker:
    def __init__(self, config: Config) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, options.nested(config)))
        self._process.start()
        theirs.close()
        self._seconds = config.cases.case_seconds
        self._bandwidth: float | None = None

    def bandwidth(self) -> float:
        """Waits for the process to start."""
        if self._bandwidth is None:
            self._bandwidth = float(self._ask(None, _START_SECONDS))
        return self._bandwidth

    def race(self, case: int, left_out: Collection[Part]) -> Report:
        self.bandwidth()
        report: Report = self._ask((case, left_out), self._seconds)
        return report

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _ask(self, request: object, seconds: float) -> Any:
        part = None
        try:
            self._pipe.send(request)
            while self._pipe.poll(seconds):
                kind, content = self._pipe.recv()
                if kind == "answer":
                    return content
                if kind == "error":
                    raise Failure(part, content)
                part = content
        except (EOFError, ConnectionError):
            self._process.join(seconds)
            raise Failure(part, f"the process ended with status {self._process.exitcode}") from None
        raise Failure(part, f"it was silent for {seconds:g} s; raise case_seconds if it is slow")


def _serve(pipe: Connection, plain: Mapping[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops it
    try:
        config = options.restore(Config, plain)
        cases, device = config.selected(), torch.device(config.contenders.device)
        config.contenders.checkouts()
        if device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        pipe.recv()
        pipe.send(("answer", bandwidth := timing.copy_bandwidth(device)))
        while True:
            case, left_out = pipe.recv()
            workload, setup = cases[case]
            race = Race(workload, setup, config, left_out, lambda part: pipe.send(("part", part)))
            report = race.run(bandwidth)
            del race
            gc.collect()  # before the next case's tables are made
            torch.cuda.empty_cache()
            pipe.send(("answer", report))
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        cause = str(error).strip().partition("\n")[0]
        pipe.send(("error", f"{type(error).__name__}: {cause:.300}"))
        os._exit(1)  # destructors would wait for a spoilt device
