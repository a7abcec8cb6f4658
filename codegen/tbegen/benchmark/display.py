"""Results as a table for the terminal."""

import statistics
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from tbegen.benchmark.results import Measurement, Results


def show(results: Results) -> None:
    if not results.measurements:
        return
    print(headline(results))
    print_table(_table(results))
    first = results.measurements[0].contender
    if any(len(each.samples) > 1 for each in results.measurements):
        print("Each figure is a median, ± half of the range between the quartiles.")
    if any(map(results.ratio, results.measurements)):
        print(f"A ratio of 2 means that {first} does twice as well.")
    print(*results.notes, sep="\n")


def headline(results: Results) -> str:
    hardware = results.environment.get("hardware", {})
    versions = results.environment.get("versions", {})
    parts = [hardware.get("cpu"), *dict.fromkeys(hardware.get("gpus", []))]
    parts += [f"torch {versions.get('torch')}"]
    parts += [f"{name} {value}" for name, value in results.facts.items()]
    return f"{results.benchmark}: {', '.join(map(str, parts))}"


def new_table(left: Iterable[str], right: Iterable[str]) -> Table:
    columns = [*map(Column, left), *(Column(name, justify="right") for name in right)]
    return Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)


def print_table(table: Table) -> None:
    """At its full width, since a cut or folded number is worse than a long line."""
    Console(width=1000, markup=False, emoji=False, highlight=False).print(table)


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _table(results: Results) -> Table:
    found = {each.key: each for each in results.measurements}
    rows = list(dict.fromkeys(key[:2] for key in found))
    columns: dict[str, list[Measurement]] = {}
    for each in results.measurements:
        columns.setdefault(each.metric, []).append(each)
    cases = list(dict.fromkeys(case for case, _ in rows))
    others = list(dict.fromkeys(name for _, name in rows))[1:] if len(cases) > 1 else []

    headings: list[str] = []
    cells: list[list[str]] = []
    for metric, measurements in columns.items():
        own = [found.get((*row, metric)) for row in rows]
        means = [_mean_ratio(results, measurements, name) for name in others]
        candidates = {
            f"{metric} {measurements[0].unit}": [_median(each) for each in own],
            "ratio": [_ratio(each and results.ratio(each)) for each in own] + means,
            "floor": [_floor(each) for each in own],
        }
        for heading, column in candidates.items():
            if any(column):
                headings.append(heading)
                cells.append(column + [""] * len(others))

    table = new_table(["case", "contender"], headings)
    labels = [*rows, *(("geometric mean", name) for name in others)]
    for index, (case, name) in enumerate(labels):
        is_new = index == 0 or labels[index - 1][0] != case
        table.add_row(case if is_new else "", name, *(column[index] for column in cells))
    return table


def _median(measurement: Measurement | None) -> str:
    if measurement is None:
        return ""
    spread = f" ±{measurement.spread:3.0%}" if len(measurement.samples) > 1 else ""
    return amount(measurement.median) + spread


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _floor(measurement: Measurement | None) -> str:
    if measurement is None or measurement.floor is None:
        return ""
    return f"{amount(measurement.floor)} ({measurement.floor / measurement.median:3.0%})"


def _mean_ratio(results: Results, measurements: Sequence[Measurement], contender: str) -> str:
    own = (results.ratio(each) for each in measurements if each.contender == contender)
    ratios = [ratio for ratio in own if ratio is not None]
    return _ratio(statistics.geometric_mean(ratios) if ratios else None)
