"""Strict reading of YAML 1.2 files, with the file and line in each error."""

import codecs
import contextlib
import difflib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from tbegen.errors import SpecError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""An alias counts as all that it stands for."""

_NULLS = ("", "~", "null", "Null", "NULL")
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+")
_DECIMAL = re.compile(rf"[-+]?(\.[0-9]+|{_DIGITS}(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_INFINITY = re.compile(r"[-+]?\.(inf|Inf|INF)")
_REMEDIES = {"\t": "use spaces, not tabs", "`": "remove the Markdown code fence"}
# What people call a choice, where the nearest spelling would be another one, or none.
_SYNONYMS = {"gpu": "cuda", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_CORE_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")


@attrs.frozen
class Node:
    """A value and its place. The reader says which type it expects, so none is ever guessed."""

    path: Path
    line: int
    name: str
    """What messages call it: usually its key."""
    value: "str | list[Node] | list[tuple[Node, Node]]"
    kind: str
    """`plain` or `quoted` text, a `list` of nodes, or a `mapping` as pairs of them."""

    def error(self, problem: str) -> SpecError:
        return SpecError(f"{self.path}:{self.line}: {problem}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Give this place to a SpecError that a spec class raises."""
        try:
            yield
        except SpecError as error:
            raise self.error(str(error)) from None

    @property
    def is_null(self) -> bool:
        return self.kind == "plain" and self.value in _NULLS

    @property
    def is_blank(self) -> bool:
        """Nothing follows the key."""
        return self.kind == "plain" and not self.value

    def mapping(self, keys: Collection[str] | None = None) -> dict[str, "Node"]:
        """The values by key, refusing any but `keys`. An empty section has none."""
        if self.is_null:
            return {}
        if self.kind != "mapping":
            raise self.mismatch("lines of `key: value`, with a space after each colon")
        pairs: Any = self.value
        for key, _ in pairs:
            if keys is not None and key.value not in keys:
                raise key.error(f"the key {key.value!r} is unknown; {_advice(key.value, keys)}")
        return {key.value: attrs.evolve(value, name=key.value) for key, value in pairs}

    def members(self) -> list["Node"]:
        """A list's members. Any other value stands for a list of one."""
        if self.kind != "list":
            return [self]
        members: Any = self.value
        if not members:
            raise self.error(f"{self.name} is an empty list; give it at least one member")
        return [attrs.evolve(member, name=f"a member of {self.name}") for member in members]

    def text(self) -> str:
        if self.is_null or not isinstance(self.value, str):
            raise self.mismatch("text")
        return self.value

    def choice(self, choices: Collection[str]) -> str:
        """The one that is named, whatever the letter case, underscores and hyphens."""
        if self.is_null or not isinstance(self.value, str):
            raise self.mismatch(f"one of {', '.join(choices)}")
        for choice in (self.value, *choices):
            if choice in choices and _folded(choice) == _folded(self.value):
                return choice
        raise self.error(f"{self.name} is {self._shown()}; {_advice(self.value, choices)}")

    def flag(self) -> bool:
        if self._plain().lower() not in ("true", "false"):
            raise self.mismatch("true or false")
        return self._plain().lower() == "true"

    def integer(self) -> int:
        text = self._plain()
        if len(text) > 100 or not _INTEGER.fullmatch(text):
            raise self.mismatch("a whole number")
        if re.match("[-+]?0[0-9_]", text):  # octal in YAML 1.1, or what is left of `[1,024]`
            raise self.mismatch("a whole number with no leading zero or thousands separator")
        return int(text, 0)

    def number(self) -> float:
        text = self._plain()
        if _INFINITY.fullmatch(text):
            return float(text.replace(".", ""))
        if _DECIMAL.fullmatch(text):
            return float(text)
        raise self.mismatch("a number, such as 0.001 or 1e-3")

    def mismatch(self, expected: str) -> SpecError:
        unquoted = ", without quotes" if self.kind == "quoted" else ""
        return self.error(f"{self.name} is {self._shown()}; use {expected}{unquoted}")

    def _plain(self) -> str:
        return str(self.value) if self.kind == "plain" else ""

    def _shown(self) -> str:
        if not isinstance(self.value, str):
            return f"a {self.kind}"
        if self.is_null:
            return self.value or "empty"
        return repr(self.value if len(self.value) <= 60 else self.value[:57] + "...")


def read_yaml(path: str | os.PathLike[str]) -> Node:
    """The file's one document. An empty file gives a null node."""
    return parse_yaml(_read_text(Path(path)), Path(path))


def parse_yaml(text: str, path: Path) -> Node:
    """As `read_yaml`, for text that messages place at `path`."""
    try:
        documents = _Composer(path, YAML(typ="safe", pure=True).parse(text)).documents()
    except SpecError:
        raise
    except MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(f"{path}:{line}: YAML allows no control character; remove it") from None
    except (AssertionError, ValueError, OverflowError) as error:  # a bad directive or escape
        raise SpecError(f"{path}:1: this is not valid YAML 1.2 ({error}); correct it") from None
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here; give it a file of its own")
    return documents[0] if documents else Node(path, 1, "the file", "", "plain")


class _Composer:
    """Builds nodes from the parser's events, and stops as soon as a limit is passed."""

    def __init__(self, path: Path, stream: Iterator[Any]) -> None:
        self._path = path
        self._stream = stream
        self._count = 0
        self._anchors: dict[str, tuple[Node, int]] = {}

    def documents(self) -> list[Node]:
        roots = (event for event in self._stream if isinstance(event, events.NodeEvent))
        return [node for event in roots if not (node := self._node(event, 0)).is_blank]

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(self._path, event.start_mark.line + 1, "the file", "", "plain")
        if depth > MAX_DEPTH:
            raise node.error(f"values are nested more than {MAX_DEPTH} deep; flatten them")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.error(f"*{event.anchor} names no finished anchor; define it earlier")
            target, size = self._anchors[event.anchor]
            self._add(node, size)
            return target
        if event.tag is not None and not _CORE_TAG.fullmatch(event.tag):
            raise node.error(f"the tag {event.tag} is not supported; remove it")
        before = self._count
        self._add(node, 1)
        if isinstance(event, events.ScalarEvent):
            quoted = event.tag.endswith(":str") if event.tag else event.style
            node = attrs.evolve(node, value=event.value, kind="quoted" if quoted else "plain")
        elif isinstance(event, events.SequenceStartEvent):
            node = attrs.evolve(node, value=list(self._children(depth)), kind="list")
        else:
            node = attrs.evolve(node, value=_pairs(self._children(depth)), kind="mapping")
        if event.anchor is not None:
            self._anchors[event.anchor] = node, self._count - before
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        for event in self._stream:
            if isinstance(event, events.CollectionEndEvent):
                return
            yield self._node(event, depth + 1)

    def _add(self, node: Node, count: int) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise node.error(f"the file expands to more than {MAX_VALUES:,} values; shorten it")


def _pairs(nodes: Iterator[Node]) -> list[tuple[Node, Node]]:
    pairs: dict[str, tuple[Node, Node]] = {}
    for key, value in zip(nodes, nodes, strict=True):
        name = attrs.evolve(key, name="a key").text()
        if name in pairs:
            first = pairs[name][0].line
            raise key.error(f"the key {name!r} is repeated from line {first}; keep one of them")
        # The parser places a missing value where the next one starts.
        pairs[name] = key, attrs.evolve(value, line=key.line) if value.is_blank else value
    return list(pairs.values())


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}; pass the path of a YAML file") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}: the file is larger than {MAX_BYTES // 1024} KiB; shorten it")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\N{NO-BREAK SPACE}", " ")  # what text copied from a web page has


def _syntax_error(path: Path, text: str, error: MarkedYAMLError) -> SpecError:
    mark = error.problem_mark or error.context_mark
    problem = str(error.problem)
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    culprit = text[mark.index : mark.index + 1]
    remedy = _REMEDIES.get(culprit, "check the indentation, colons and brackets")
    return SpecError(f"{path}:{mark.line + 1}: this is not valid YAML ({problem}); {remedy}")


def _folded(word: str) -> str:
    return re.sub("[-_]", "", word.strip().casefold())


def _advice(word: str, choices: Collection[str]) -> str:
    by_folded = {_folded(choice): choice for choice in choices}
    folded = _folded(word[:100])
    nearest = difflib.get_close_matches(_SYNONYMS.get(folded, folded), by_folded, n=1)
    allowed = f"one of {', '.join(choices)}"
    return f"did you mean {by_folded[nearest[0]]!r}? Use {allowed}" if nearest else f"use {allowed}"
