"""Measurements, and the JSON file that holds a run's."""

import json
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import attrs
from attrs import validators
from rich.progress import Progress

from tbegen.errors import SpecError, TbegenError
from tbegen.spec import forms

T = TypeVar("T")

VERSION = 1

_FORM = {
    "environment": {"hardware": {"cpu": str, "gpus": [str]}, "versions": {"torch": str}},
    "notes": [str],
    "measurements": [{"samples": [Real], "is_peer": bool}],
}
# Far beyond any measurement, and close enough for their sums and ratios to be finite.
_LEAST, _MOST = 1e-100, 1e100

_is_text = validators.instance_of(str)
_is_dict = validators.instance_of(dict)


class Disagreement(TbegenError):
    """Contenders did not compute the same thing."""


def _amount(value: float) -> float:
    if value != 0 and not _LEAST < value < _MOST:
        raise ValueError(f"an amount is {value}; it must be finite, and not negative")
    return float(value)


def _amounts(values: Iterable[float]) -> tuple[float, ...]:
    if not (amounts := tuple(map(_amount, values))):
        raise ValueError("samples must be one or more numbers")
    return amounts


@attrs.frozen
class Measurement:
    """Samples of one quantity. Less is better, unless the unit is a rate: `rows/s`, or `%`."""

    case: str = attrs.field(validator=_is_text)
    contender: str = attrs.field(validator=_is_text)
    metric: str = attrs.field(validator=_is_text)
    samples: Sequence[float] = attrs.field(converter=_amounts)
    unit: str = attrs.field(default="ms", validator=_is_text)
    floor: float | None = attrs.field(default=None, converter=attrs.converters.optional(_amount))
    """The time that the bytes which must move would take at the copy bandwidth."""
    resolution: float = attrs.field(default=0.0, converter=_amount)
    """A difference this small means nothing."""
    is_peer: bool = attrs.field(default=False, converter=bool)
    """Of another project's code, which cannot make a comparison fail."""

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith(("/s", "%"))

    @property
    def key(self) -> tuple[str, str, str]:
        return self.case, self.contender, self.metric

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def percentile(self, percent: int) -> float:
        if len(self.samples) == 1:
            return self.samples[0]
        return statistics.quantiles(self.samples, n=100, method="inclusive")[percent - 1]

    @property
    def spread(self) -> float:
        """Half of the range between the quartiles, as a share of the median."""
        return (self.percentile(75) - self.percentile(25)) / 2 / (self.median or 1)

    def cost_over(self, other: "Measurement") -> float | None:
        """How many times as slow, or as large, as `other`. A zero has no ratio."""
        if not self.median or not other.median:
            return None
        ratio = self.median / other.median
        return 1 / ratio if self.is_rate else ratio


@attrs.define
class Results:
    benchmark: str = attrs.field(validator=_is_text)
    config: dict[str, Any] = attrs.field(validator=_is_dict)
    environment: dict[str, Any] = attrs.field(validator=_is_dict)
    facts: dict[str, Any] = attrs.field(factory=dict, validator=_is_dict)
    notes: list[str] = attrs.field(factory=list, validator=validators.deep_iterable(_is_text))
    measurements: list[Measurement] = attrs.field(factory=list)

    def ratio(self, measurement: Measurement) -> float | None:
        """Its cost over that of the run's first contender, in the same case."""
        key = (measurement.case, self.measurements[0].contender, measurement.metric)
        first = next((each for each in self.measurements if each.key == key), None)
        return None if first is None or first is measurement else measurement.cost_over(first)

    def save(self, path: Path) -> None:
        data = {"version": VERSION, **attrs.asdict(self)}
        for entry, each in zip(data["measurements"], self.measurements, strict=True):
            entry["samples"] = [float(f"{sample:.6g}") for sample in each.samples]
            entry |= {"p50": each.median, "p90": each.percentile(90), "ratio": self.ratio(each)}
        write_file(path, json.dumps(data, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        remedy = "pass a file that `tbegen bench --output` wrote"
        try:
            data = json.loads(path.read_bytes())
            version = data.pop("version")
            if version == VERSION:
                if forms.misfit(data, _FORM, "") or not data["measurements"]:
                    raise ValueError
                json.dumps(data, ensure_ascii=False).encode()  # a lone surrogate cannot be printed
                fields = attrs.fields_dict(Measurement)
                found = [Measurement(**{f: e[f] for f in fields}) for e in data["measurements"]]
                return cls(**data | {"measurements": found})
        except OSError as error:
            raise SpecError(f"{path}: {error.strerror}; {remedy}") from None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise SpecError(f"{path}: these are not benchmark results; {remedy}") from None
        raise SpecError(f"{path}: its version is {version!r}, not {VERSION}; upgrade tbegen")


class Recorder:
    """What a running benchmark reports to."""

    def __init__(self, results: Results, progress: Progress, output: Path | None = None) -> None:
        self.has_failed = False
        self._output = output
        self._results = results
        self._progress = progress

    def add(self, measurement: Measurement) -> None:
        self._results.measurements.append(measurement)

    def fact(self, name: str, value: str | float) -> None:
        """Something about the whole run, shown above its table."""
        self._results.facts[name] = value

    def note(self, text: str) -> None:
        if text not in self._results.notes:
            self._results.notes.append(text)

    def fail(self, text: str) -> None:
        """The run goes on, and its exit status will be 1."""
        self.has_failed = True
        self.note(f"FAILED {text}")

    def save(self) -> None:
        """What is known so far, in case the run is stopped. A pipe gets only the whole."""
        if self._output and (self._output.is_file() or not self._output.exists()):
            self._results.save(self._output)

    def track(self, cases: Sequence[T], describe: Callable[[T], str] = str) -> Iterator[T]:
        """Each case, behind a progress bar that is drawn only between them."""
        task = self._progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            self._progress.update(task, description=describe(case), completed=done, refresh=True)
            yield case
        self._progress.remove_task(task)


def require_writable(path: Path) -> None:
    """Asked before a long run, so that its results are not lost at the end."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SpecError(f"{path} cannot be written; name a file in a folder that you can write to")


def write_file(path: Path, text: str) -> None:
    """Whole or not at all, unless the path is a link or a device such as /dev/stdout."""
    is_special = path.is_symlink() or (path.exists() and not path.is_file())
    draft = path if is_special else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        if not is_special:
            draft.replace(path)
    except OSError as error:
        if not is_special and draft.exists():
            draft.unlink()
        raise SpecError(f"{path}: {error.strerror}; write to another place") from None
