"""Seeded damage to files and to nested data. `TBEGEN_TEST_FUZZ=50` tries 50 times as much."""

import math
import os

import hypothesis
from hypothesis import strategies as st

THOROUGHNESS = int(os.environ.get("TBEGEN_TEST_FUZZ", "1"))
NUMBERS = [0, 1, 2, 3, -1, 7, 2**24, 2**31, 2**32, 2**53, 2**63 - 1, -(2**63), 2**64, 10**400]
JSON_VALUES = [
    *NUMBERS,
    *(None, True, False, 0.5, -0.5, 5e-324, 1e308, math.inf, math.nan),
    *("", "1", "x", "..", "\0", "é\n", "\ud800", [], [[]], [None], [1, 2], ["x"], {}, {"x": 1}),
]
_PIECES = [
    b"\0",
    b"\xff",
    b"\xff" * 8,
    b"[" * 3000,
    b"9" * 5000,
    *(bytes([c]) for c in b'"{}[],:-1'),
]


def fuzzed(examples):
    """Runs a test that takes `data` on the same examples every time."""
    settings = hypothesis.settings(
        max_examples=examples * THOROUGHNESS,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: settings(hypothesis.given(data=st.data())(test))


@st.composite
def damaged_bytes(draw, content, pieces=_PIECES):
    """With up to three bytes changed, pieces put in, or ends cut off."""
    for _ in range(draw(st.integers(1, 3))):
        at, kind = draw(st.integers(0, len(content))), draw(st.integers(0, 7))
        if kind < 4:
            content = content[:at] + bytes([draw(st.integers(0, 255))]) + content[at + 1 :]
        elif kind < 7:
            rest = content[at + draw(st.integers(0, 12)) :]
            content = content[:at] + draw(st.sampled_from(pieces)) + rest
        else:
            content = content[:at]
    return content


@st.composite
def damaged_data(draw, data, replacements=lambda _: st.sampled_from(JSON_VALUES)):
    """With one or two parts replaced, removed or repeated. `data` itself is left as it is."""

    def damage(value, path):
        if not path:
            return draw(replacements(value))
        members, key = dict(_members(value)), path[0]
        kind = draw(st.integers(0, 5)) if len(path) == 1 else 0
        if kind == 4:
            del members[key]
        elif kind == 5:
            members["extra"] = members[key]
        else:
            members[key] = damage(members[key], path[1:])
        return members if isinstance(value, dict) else type(value)(members.values())

    for _ in range(draw(st.integers(1, 2))):
        data = damage(data, draw(st.sampled_from([*_paths(data)])))
    return data


def _members(value):
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _paths(value):
    for key, member in _members(value):
        yield from ((key, *path) for path in _paths(member))
    yield ()
