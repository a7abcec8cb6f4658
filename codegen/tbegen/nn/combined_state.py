"""The state of several optimizers as that of one: live, and in a state_dict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch.optim import Optimizer

from tbegen.errors import SpecError
from tbegen.runtime import torch_private

StateDict = dict[str, Any]
# What parts save beside their groups and their parameters' state. Absent if there is none.
_EXTRAS = "parts"


def owners(parts: Sequence[Optimizer]) -> dict[Any, Optimizer]:
    return {p: part for part in parts for group in part.param_groups for p in group["params"]}


class CombinedState(MutableMapping[Any, Any]):
    """A view of the parts' `state`. Like theirs, it makes an entry when a missing one is read."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self._parts = parts

    def __getitem__(self, key: Any) -> Any:
        return self._home(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._home(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._home(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in part.state for part in self._parts)

    def __iter__(self) -> Iterator[Any]:
        return (key for part in self._parts for key in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)

    def __bool__(self) -> bool:
        # A distributed checkpoint creates the state of an optimizer that has none, and loads only
        # what then exists. Some parts have state from the start, so it has to ask each of them.
        if initialise := torch_private.calling_state_initialiser():
            for part in self._parts:
                initialise(part)
            return True
        return len(self) > 0

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.copy().__reduce__()

    def copy(self) -> defaultdict[Any, Any]:
        return defaultdict(dict, self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._home(key).get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._home(key).pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._home(key).setdefault(key, default)

    def _home(self, key: Any) -> MutableMapping[Any, Any]:
        for part in self._parts:
            if key in part.state:
                return part.state
        return owners(self._parts).get(key, self._parts[-1]).state


def join(saved: Sequence[StateDict]) -> StateDict:
    """The parts' state_dicts in torch's layout, with their parameters numbered through."""
    state: dict[int, Any] = {}
    groups, extras, count = [], [], 0
    for own in saved:
        keys = [key for group in own["param_groups"] for key in group["params"]]
        number = {key: count + place for place, key in enumerate(keys)}
        count += len(keys)
        groups += [{**g, "params": [number[k] for k in g["params"]]} for g in own["param_groups"]]
        state |= {number[key]: value for key, value in own["state"].items() if key in number}
        if not own["state"]:  # as in plain SGD. A distributed checkpoint would miss the entries.
            state |= {place: {} for place in number.values()}
        extra = {key: value for key, value in own.items() if key not in ("state", "param_groups")}
        if loose := {key: value for key, value in own["state"].items() if key not in number}:
            extra["state"] = loose
        extras.append(extra)
    return {"state": state, "param_groups": groups, **({_EXTRAS: extras} if any(extras) else {})}


def split(joined: StateDict, parts: Sequence[Optimizer]) -> list[StateDict]:
    """What each part would have saved by itself."""
    try:
        sizes = [len(group["params"]) for group in joined["param_groups"]]
        state: Mapping[Any, Any] = dict(joined["state"])
    except (KeyError, TypeError, ValueError):
        raise SpecError("this is not an optimizer's state_dict; load one that it saved") from None
    wanted = [len(group["params"]) for part in parts for group in part.param_groups]
    if sizes != wanted:
        raise SpecError(
            f"the state_dict has param groups of {sizes} parameters, and this optimizer of "
            f"{wanted}; combine the same optimizers, in the same order, as when it was saved"
        )
    remaining, saved = iter(joined["param_groups"]), []
    for part, extra in zip(parts, joined.get(_EXTRAS, [{}] * len(parts)), strict=True):
        groups = [next(remaining) for _ in part.param_groups]
        number = {key: n for n, key in enumerate(k for group in groups for k in group["params"])}
        own = {number[key]: value for key, value in state.items() if key in number}
        own = {key: value for key, value in own.items() if not isinstance(value, dict) or value}
        groups = [{**g, "params": [number[key] for key in g["params"]]} for g in groups]
        saved.append({**extra, "state": own | extra.get("state", {}), "param_groups": groups})
    return saved
