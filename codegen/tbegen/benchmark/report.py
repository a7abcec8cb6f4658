"""Results as SVG charts and a Markdown page."""

import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from tbegen.benchmark import display
from tbegen.benchmark.results import Measurement, Results, write_file

_COLOURS = ("#0969da", "#8c959f", "#bf8700", "#1a7f37", "#8250df", "#cf222e")
_BAR, _ROW, _GAP, _CHARACTER = 420, 20, 12, 7.5
# What Markdown reads anywhere in a line, in a bare link, or at the start of a block. An underscore
# inside a word is plain.
_MARKUP = re.compile(
    r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+]|(?<=\d)[.)](?= |$)"
)


def write_report(results: Results, folder: Path, stem: str) -> list[Path]:
    """A chart for each metric, then a page with the tables and the charts."""
    lines = [f"# {_escaped(stem)}", "", _escaped(display.headline(results)), ""]
    lines += _table(*display.tabulate(results), labels=2)
    lines += ["", *(f"- {_escaped(note)}" for note in display.footnotes(results))]
    charts: list[Path] = []
    for metric, unit in {each.metric: each.unit for each in results.measurements}.items():
        name = f"{stem}-{re.sub(r'[^a-zA-Z0-9]+', '_', metric)}"
        while (path := folder / f"{name}.svg") in charts:  # metrics may differ only in signs
            name += "_"
        write_file(path, chart(results, metric))
        charts.append(path)
        lines += ["", f"## {_escaped(f'{metric}, {unit}')}", ""]
        lines += _table(*display.side_by_side(results, metric), labels=1)
        lines += ["", f"![{_escaped(metric)}]({urllib.parse.quote(os.fsencode(path.name))})"]
    page = folder / f"{stem}.md"
    write_file(page, "\n".join(lines) + "\n")
    return [*charts, page]


def _table(headings: display.Row, rows: Sequence[display.Row], labels: int) -> list[str]:
    rule = ["---"] * labels + ["---:"] * (len(headings) - labels)
    headings, *cells = ([*map(_escaped, row)] for row in (headings, *rows))
    return [f"| {' | '.join(row)} |" for row in (headings, rule, *cells)]


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", display.visible(text).strip())


def chart(results: Results, metric: str) -> str:
    """A bar for each median, crossed by its quartiles. Each case has its own scale."""
    own = [each for each in results.measurements if each.metric == metric]
    contenders = list(dict.fromkeys(each.contender for each in results.measurements))
    name_x = 2 * _GAP + _width([each.case for each in own])
    bar_x = name_x + _GAP + _width(contenders)
    better = "longer" if own[0].is_rate else "shorter"
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    title = f"{metric}, {own[0].unit} ({better} is better; each case has its own scale)"
    _add(svg, "text", title, x=_GAP, y=24, font_size=15, font_weight="bold")
    _add(svg, "text", display.headline(results), x=_GAP, y=42, fill="#57606a")

    y = 60
    for case in dict.fromkeys(each.case for each in own):
        bars = [each for each in own if each.case == case]
        scale = _BAR / (max(each.percentile(75) for each in bars) or 1)
        _add(svg, "text", case, x=_GAP, y=y + 12, font_weight="bold")
        for each in bars:
            colour = _COLOURS[contenders.index(each.contender) % len(_COLOURS)]
            low, high = (bar_x + scale * each.percentile(percent) for percent in (25, 75))
            _add(svg, "text", each.contender, x=name_x, y=y + 12)
            _add(svg, "rect", x=bar_x, y=y, width=scale * each.median, height=16, fill=colour)
            _add(svg, "line", x1=low, x2=high, y1=y + 8, y2=y + 8, stroke="black")
            _add(svg, "text", _label(results, each), x=high + 6, y=y + 12)
            y += _ROW
        y += _GAP
    width = max(bar_x + _BAR + 130, 2 * _GAP + _width([display.headline(results)]))
    svg.attrib |= {"width": f"{width:.0f}", "height": str(y)}
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12"}
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _label(results: Results, measurement: Measurement) -> str:
    ratio = results.ratio(measurement)
    return display.amount(measurement.median) + (f" ({ratio:.1f}x)" if ratio else "")


def _width(texts: Sequence[str]) -> float:
    return _CHARACTER * max(map(len, texts))


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: float | str) -> None:
    named = {
        key.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
        for key, value in attributes.items()
    }
    ElementTree.SubElement(parent, tag, named).text = display.visible(text)
