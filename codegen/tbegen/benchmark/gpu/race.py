"""Times one case."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs
import torch

from tbegen.benchmark import agreement, contenders, timing, traffic
from tbegen.benchmark.batches import Ids, make_batches, make_gradients
from tbegen.benchmark.checkout import Setup, Unavailable
from tbegen.benchmark.contenders import Contender
from tbegen.benchmark.gpu.config import Config
from tbegen.benchmark.results import Disagreement, Measurement
from tbegen.benchmark.workloads import Workload

SECOND_FBGEMM = "fbgemm (experimental)"
_METRICS = ("step", "host", "graph", "forward")

Part = tuple[str, str]
"""A contender, with `step` for all of its work or `graph` for its capture and replay."""
Work = Callable[[], object]


@attrs.define
class Report:
    measurements: list[Measurement] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)
    failures: list[str] = attrs.field(factory=list)


class Race:
    def __init__(
        self,
        workload: Workload,
        setup: Setup,
        config: Config,
        left_out: Collection[Part],
        announce: Callable[[Part | None], None],
    ) -> None:
        """`announce` hears whose work comes next, so that a crash can be put down to it."""
        self._case, self._setup, self._config = workload.name, setup, config
        self._left_out, self._announce = left_out, announce
        self._clock = timing.Clock(setup.device)
        self._report = Report()
        self._samples: dict[tuple[str, str], list[float]] = defaultdict(list)
        options = config.timing
        self._batches = make_batches(
            workload, 1 + options.batches, options.seed, device=setup.device
        )
        self._grads = make_gradients(workload, self._batches, setup.pooling, options.seed)

    def run(self, bandwidth: float) -> Report:
        found = self._agreeing(self._contenders())
        pairs = list(zip(self._batches, self._grads, strict=True))
        with timing.no_collections():
            steps = {
                name: [functools.partial(_step, each, *pair) for pair in pairs]
                for name, each in found.items()
            }
            self._take_turns("step", steps)
            lookups: dict[str, list[Work]] = {
                name: [functools.partial(each.forward, *ids) for ids in self._batches]
                for name, each in found.items()
            }
            with torch.no_grad():
                self._take_turns("forward", lookups)
            graphs = {}
            for name in found:
                if can_capture(self._setup.device) and (name, "graph") not in self._left_out:
                    self._begin((name, "graph"))
                    graphs[name] = [capture(steps[name][1:])] * 2
            self._take_turns("graph", graphs)
        self._begin(None)
        self._record(list(found), bandwidth)
        return self._report

    def _begin(self, part: Part | None) -> None:
        if self._setup.device.type == "cuda":
            torch.cuda.synchronize()  # which raises the fault of the part before
        self._announce(part)

    def _contenders(self) -> dict[str, Contender]:
        setup, options = self._setup, self._config.contenders
        names, checkouts = options.names(), options.checkouts()
        if "fbgemm" in names and setup.pooling != "none":  # unpooled lookups have one kernel
            names.append(SECOND_FBGEMM)
        found: dict[str, Contender] = {}
        for name in (name for name in names if (name, "step") not in self._left_out):
            self._begin((name, "step"))
            try:
                if name not in checkouts:
                    contender = contenders.fbgemm(setup, experimental=name == SECOND_FBGEMM)
                else:
                    if setup.backend != "reference":
                        checkouts[name].load(setup)
                    contender = contenders.fused(setup, checkouts[name])
            except Unavailable as reason:
                self._report.notes.append(
                    f"{self._case}: {_shown(name)} is left out, because {reason}"
                )
                continue
            first = next(iter(found.values()), None)
            for index, weight in enumerate(contender.weights):
                if first is None:
                    contenders.fill_rows(weight, setup.tables[index], index)
                else:
                    weight.copy_(first.weights[index])
            found[name] = contender
        return found

    def _agreeing(self, found: dict[str, Contender]) -> dict[str, Contender]:
        leader, agreeing = None, {}
        for name, contender in found.items():
            self._begin((name, "step"))
            outcome = agreement.first_step(name, contender, self._batches[0], self._grads[0])
            leader = leader or outcome
            try:
                agreement.require_alike(self._case, outcome, leader)
                agreeing[name] = contender
            except Disagreement as error:
                self._report.failures.append(str(error))
        return agreeing

    def _take_turns(self, metric: str, works: Mapping[str, Sequence[Work]]) -> None:
        """A turn's first call is off the clock, and fills the queue. The first turn warms up."""
        options, clock = self._config.timing, self._clock
        for name, turn in timing.in_turn(list(works), range(1 + options.turns)) if works else ():
            self._begin((name, "graph" if metric == "graph" else "step"))
            first, *timed = works[name]
            first()
            start, host_start = clock.mark(), time.perf_counter()
            for work in timed:
                work()
            host_end, end = time.perf_counter(), clock.mark()
            if turn:
                self._samples[name, metric].append(clock.milliseconds(start, end) / options.batches)
            if turn and metric == "step":
                self._samples[name, "host"].append(1e3 * (host_end - host_start) / options.batches)

    def _record(self, names: Sequence[str], bandwidth: float) -> None:
        ids, grad, report = self._batches[-1], self._grads[-1], self._report
        distinct = traffic.distinct_rows(ids, len(self._setup.tables))
        floors = traffic.floors(self._setup, distinct, ids, grad, bandwidth)
        best: dict[tuple[str, str], Measurement] = {}
        experimental = []
        for metric in _METRICS:
            for name in (name for name in names if (name, metric) in self._samples):
                key, is_peer = (_shown(name), metric), name != "tbegen"
                floor = None if is_peer else floors.get(metric)
                samples = self._samples[name, metric]
                measured = Measurement(self._case, *key, samples, floor=floor, is_peer=is_peer)
                if key not in best or measured.median < best[key].median:
                    best[key] = measured
                    experimental += [metric] if name == SECOND_FBGEMM else []
        report.measurements += best.values()
        note = f"{self._case}: {len(ids.indices):,} ids, {sum(distinct):,} distinct"
        if experimental:
            note += f"; fbgemm has use_experimental_tbe for {', '.join(experimental)}"
        report.notes.append(note)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(works: Sequence[Work]) -> Work:
    """One graph for them all, on the stream that has warmed them up."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for work in works:
            work()
    return graph.replay


def _step(contender: Contender, ids: Ids, grad: torch.Tensor) -> None:
    contender.forward(*ids).backward(grad)


def _shown(name: str) -> str:
    return "fbgemm" if name == SECOND_FBGEMM else name
