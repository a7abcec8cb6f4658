"""Builds every library, then has a worker time each case, and carries on past failures."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tbegen.benchmark import checkout
from tbegen.benchmark.checkout import Setup, Unavailable
from tbegen.benchmark.gpu.config import Config
from tbegen.benchmark.gpu.race import Part, Report
from tbegen.benchmark.gpu.worker import Failure, Worker
from tbegen.benchmark.groups import require_device
from tbegen.benchmark.results import Recorder
from tbegen.benchmark.workloads import Workload

# Each failure costs a new process, so what fails in this many cases running is given up.
_PATIENCE = {"step": 3, "graph": 2}


def run(config: Config, recorder: Recorder) -> None:
    cases = config.selected()
    require_device(config.contenders.device)
    if config.contenders.baseline:
        recorder.fact("baseline", checkout.describe(config.contenders.baseline))
    if config.cases.build_only:
        _build(cases, config, recorder)
        return
    supervisor = Supervisor(lambda: Worker(config), recorder)
    try:
        unbuilt = _build(cases, config, recorder)
        for index in recorder.track(range(len(cases)), lambda index: cases[index][0].name):
            supervisor.run_case(index, cases[index][0].name, unbuilt[index])
            recorder.save()
    finally:
        supervisor.stop()


def _build(
    cases: Sequence[tuple[Workload, Setup]], config: Config, recorder: Recorder
) -> list[set[Part]]:
    """For each case, the contenders whose library could not be built."""
    unbuilt: list[set[Part]] = [set() for _ in cases]
    if config.contenders.backend == "reference":
        return unbuilt
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        builds, needs = {}, []
        for index, (_, setup) in enumerate(cases):
            for name, version in config.contenders.checkouts().items():
                try:
                    library, build = version.builder(setup)
                except Unavailable:  # the race says so
                    continue
                if library not in builds:
                    builds[library] = pool.submit(build)
                needs.append((index, name, builds[library]))
        for index, name, future in needs:
            if error := future.exception():
                recorder.fail(f"{cases[index][0].name}: {name} was not built: {error}")
                unbuilt[index].add((name, "step"))
    return unbuilt


class Supervisor:
    def __init__(self, start: Callable[[], Worker], recorder: Recorder) -> None:
        self._start, self._recorder = start, recorder
        self._worker: Worker | None = start()  # it imports while the libraries build
        self._failures: Counter[Part] = Counter()
        self._given_up: set[Part] = set()

    def run_case(self, index: int, case: str, unbuilt: set[Part]) -> None:
        """After a contender's failure, the case starts again without that part."""
        recorder, failed = self._recorder, set[Part]()
        while True:
            try:
                self._keep(self._race(index, unbuilt | failed | self._given_up))
                break
            except Failure as failure:
                self.stop()
                who = "the case" if failure.part is None else "{}'s {}".format(*failure.part)
                recorder.fail(f"{case}: {who} failed: {failure}")
                recorder.save()
                if failure.part is None:
                    break
                failed.add(failure.part)
        self._failures = Counter({part: self._failures[part] + 1 for part in failed})
        for (name, work), count in self._failures.items():
            if count == _PATIENCE[work]:
                self._given_up.add((name, work))
                recorder.fail(f"{name}'s {work} failed in {count} cases running, and is given up")

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None

    def _race(self, index: int, left_out: set[Part]) -> Report:
        self._worker = self._worker or self._start()
        self._recorder.fact("copy GB/s", round(self._worker.bandwidth() / 1e9, 1))
        return self._worker.race(index, left_out)

    def _keep(self, report: Report) -> None:
        for measurement in report.measurements:
            self._recorder.add(measurement)
        for note in report.notes:
            self._recorder.note(note)
        for failure in report.failures:
            self._recorder.fail(failure)
