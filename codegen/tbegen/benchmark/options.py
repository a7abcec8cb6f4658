"""Flags and YAML keys from attrs classes.

A configuration's fields are groups, and a group's fields are options. An option is a bool, int,
float, str, Path or Literal, an attrs class of options, or a tuple or an optional one of these. A
class with `from_node` and `to_plain` reads and prints itself.
"""

import argparse
import io
import re
import tempfile
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
from ruamel.yaml import YAML

from tbegen.errors import SpecError
from tbegen.spec.validation import Validator
from tbegen.spec.yaml_file import Node, parse_yaml, read_yaml

T = TypeVar("T")

_SCALARS: dict[type, Callable[[Node], Any]] = {
    bool: Node.flag,
    int: Node.integer,
    float: Node.number,
    str: Node.text,
    Path: lambda node: (node.path.parent / Path(node.text()).expanduser()).absolute(),
}


def option(default: Any, help: str, *, low: float | None = None, high: float = 2**32 - 1) -> Any:
    """A field with its help. `low` and `high` bound a number, or each number of a tuple."""
    validator = None if low is None else _within(low, high)
    return attrs.field(default=default, validator=validator, metadata={"help": help})


def add_flags(parser: argparse.ArgumentParser, config: type) -> None:
    parser.add_argument(
        *_spellings("yaml_config"),
        type=Path,
        metavar="FILE",
        help="options, under their group's name or flat; flags beat the file",
    )
    parser.add_argument(
        *_spellings("print_config"), action="store_true", help="print the resolved YAML and exit"
    )
    for group in _groups(config).values():
        section = parser.add_argument_group(group.__name__)
        for field in _fields(group).values():
            section.add_argument(*_spellings(field.name), **_flag_keywords(field))


def resolve(config: type[T], path: Path | None, flags: Mapping[str, Any]) -> T:
    """Flags, as argparse left them, beat the file, and the file beats defaults."""
    groups = _groups(config)
    in_file = {} if path is None else _file_options(read_yaml(path), list(groups.values()))
    resolved = {}
    for name, group in groups.items():
        fields = _fields(group)
        given = {key: _flag_node(fields[key], flags[key]) for key in fields if flags.get(key)}
        resolved[name] = group(**_values(group, in_file) | _values(group, given))
    return config(**resolved)


def read(kind: Any, node: Node) -> Any:
    """The node as a value of this annotation."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if node.is_null else read(arguments[0], node)
    if origin is tuple:
        return tuple(read(arguments[0], member) for member in node.members())
    if origin is Literal:
        return node.choice(arguments)
    if hasattr(kind, "from_node"):
        return kind.from_node(node)
    if not attrs.has(kind):
        return _SCALARS[kind](node)
    fields = _fields(kind)
    values = _values(kind, node.mapping(fields))
    for name, field in fields.items():
        if field.default is attrs.NOTHING and name not in values:
            raise node.error(f"the key {name!r} is missing; give {field.metadata['help']}")
    with node.blamed():
        return kind(**values)


def nested(config: object) -> dict[str, Any]:
    """Plain data, under the groups' names, that `resolve` reads back as the same."""
    groups = _groups(type(config))
    return {group.__name__: _plain(getattr(config, name)) for name, group in groups.items()}


def restore(config: type[T], data: Mapping[str, Any]) -> T:
    """The inverse of `nested`, for another process: a user's optimizer class may not pickle."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(to_yaml(data), encoding="utf-8")
        return resolve(config, path, {})


def to_yaml(data: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, text)
    return text.getvalue()


class _Flag(Node):
    """A flag's value, read by the same rules as a file's. Paths start at the current folder."""

    def error(self, problem: str) -> SpecError:
        return SpecError(f"{self.path}: {problem}")


def _within(low: float, high: float) -> Validator:
    def check(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        for number in value if isinstance(value, tuple) else [value]:
            if number is not None and not low <= number <= high:
                raise SpecError(f"{field.name} is {number}; use a number from {low:,} to {high:,}")

    return check


def _fields(cls: type) -> dict[str, "attrs.Attribute[Any]"]:
    return attrs.fields_dict(cls)


def _groups(config: type) -> dict[str, type]:
    groups: dict[str, Any] = {name: field.type for name, field in _fields(config).items()}
    return groups


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def _innermost(kind: Any) -> Any:
    is_wrapped = typing.get_origin(kind) not in (None, Literal)
    return _innermost(typing.get_args(kind)[0]) if is_wrapped else kind


def _needs_a_file(kind: Any) -> bool:
    return attrs.has(_innermost(kind)) and not hasattr(_innermost(kind), "from_node")


def _flag_keywords(field: "attrs.Attribute[Any]") -> dict[str, Any]:
    text, kind = field.metadata.get("help", ""), _innermost(field.type)
    if _needs_a_file(field.type):
        return {"help": text, "metavar": "FILE", "nargs": 1}
    if field.default not in (None, ()):
        default = _plain(field.default)
        text += f" (default: {','.join(map(str, default)) if type(default) is list else default})"
    keywords: dict[str, Any] = {"help": text.replace("%", "%%"), "nargs": 1}
    if typing.get_origin(kind) is Literal:
        keywords["metavar"] = "{" + ",".join(typing.get_args(kind)) + "}"
    if typing.get_origin(field.type) is tuple:
        return keywords | {"nargs": "+"}
    if kind is bool:
        return keywords | {"nargs": "?", "const": ["true"], "type": lambda word: [word]}
    return keywords


def _flag_node(field: "attrs.Attribute[Any]", words: list[str]) -> Node:
    if _needs_a_file(field.type):
        return read_yaml(words[0])
    if words[0].startswith("{"):
        return attrs.evolve(parse_yaml(words[0], Path(f"--{field.name}")), name=field.name)
    node: Node = _Flag(Path(f"--{field.name}"), 0, field.name, words[0] or "null", "plain")
    if typing.get_origin(field.type) is not tuple:
        return node
    # A comma before a comparison belongs to a requirement such as numpy>=1,<3.
    parts = re.split(r",(?![<>=!~])", ",".join(words))
    members = [attrs.evolve(node, value=part.strip()) for part in parts if part.strip()]
    return attrs.evolve(node, value=members, kind="list")


def _file_options(root: Node, groups: list[type]) -> dict[str, Node]:
    sections = {group.__name__: _fields(group) for group in groups}
    homes = {name: section for section, fields in sections.items() for name in fields}
    found: dict[str, Node] = {}
    for key, node in root.mapping([*sections, *homes]).items():
        for name, value in node.mapping().items() if key in sections else ():
            if name in homes and name not in sections[key]:
                raise value.error(f"the key {name!r} is not in {key}; put it under {homes[name]}")
        given = node.mapping(sections[key]) if key in sections else {key: node}
        for name, value in given.items():
            if name in found:
                first = found[name].line
                raise value.error(f"the key {name!r} is repeated from line {first}; keep one")
            found[name] = value
    return found


def _values(cls: type, nodes: Mapping[str, Node]) -> dict[str, Any]:
    values = {}
    for name, field in _fields(cls).items():
        node = nodes.get(name)
        if node is None or node.is_blank or (node.value == [] and field.default == ()):
            continue
        values[name] = read(field.type, node)
        if field.validator is not None:
            with node.blamed():
                field.validator(None, field, values[name])
    return values


def _plain(value: Any) -> Any:
    if hasattr(value, "to_plain"):
        return value.to_plain()
    if attrs.has(type(value)):
        return {name: _plain(getattr(value, name)) for name in _fields(type(value))}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value
