"""How a module holds tables that are neither buffers nor, when fused, parameters."""

import bisect
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import torch

from tbegen import compiler
from tbegen.errors import SpecError
from tbegen.interrupts import uninterrupted
from tbegen.nn import arguments, checkpoint, memory, traced
from tbegen.nn.engines import LazyEngine, target_for
from tbegen.nn.fused import FusedLookup
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.nn.parameters import TableParameters, holders
from tbegen.spec import Signature
from tbegen.spec.engine import Storage

_Self = TypeVar("_Self", bound="StoredTables")
_Transform = Callable[[torch.Tensor], torch.Tensor]


class StoredTables(torch.nn.Module):
    """Moves, casts, saves, loads and copies the tables, and binds them to an engine each time."""

    optimizer: FusedOptimizer | None
    tables: TableParameters | None
    _backend: str
    _frozen: set[int]
    _first_seed: int
    _fused: FusedLookup | None

    @property
    def signature(self) -> Signature:
        return self._engine.plan.signature

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "optimizer" and "optimizer" in vars(self):
            raise AttributeError(
                "the optimizer is compiled into the module; change its param_groups[0], or build "
                "a new module and copy weights() across"
            )
        super().__setattr__(name, value)

    def flush(self) -> None:
        """Wait for pending work, and raise its errors."""
        self._engine.wait()

    @uninterrupted()
    def reset_parameters(self) -> None:
        """Draw new weights, and start the optimizer's state and step again."""
        for tensor, initialise in self._initialisers(self._settled()):
            initialise(tensor.detach())
        if self._fused is not None:
            self._fused.updater.count += 1

    def _initialisers(self, storage: Storage) -> Iterator[tuple[torch.Tensor, _Transform]]:
        """Each tensor, with what gives it its first value in place."""

        def fill(value: float) -> _Transform:
            return lambda tensor: tensor.fill_(value)

        plan = self._engine.plan
        for table, weight in zip(storage.tables, storage.weights, strict=True):
            yield weight, functools.partial(memory.initialise_weight, table=table)
        for state in storage.states:
            for name, tensor in state.items():
                yield tensor, fill(plan.states[name].initial_value(plan.signature.optimizer))
        yield storage.step, fill(0)
        yield storage.seed, fill(self._first_seed)
        yield storage.skipped, fill(0)

    def _plan(self, signature: Signature, device: torch.device) -> compiler.Plan:
        arguments.require_supported(signature)
        return compiler.plan(attrs.evolve(signature, targets=[target_for(self._backend, device)]))

    @uninterrupted()
    def _attach(self, plan: compiler.Plan, storage: Storage) -> None:
        """Start to use these tensors. Everything that is set here is made again in a copy."""
        if self.tables is not None:
            storage = attrs.evolve(storage, weights=[h.weight for h in holders(self.tables)])
        self._engine = LazyEngine(plan, storage, self._backend)
        self._features = len(storage.feature_table_map)
        self._device = storage.step.device
        self._is_meta = storage.step.is_meta
        self._layout = traced.layout_of(plan.signature, storage, self._backend)
        if (earlier := self._fused) is not None:
            earlier.updater.is_stale = True
        if self.optimizer is not None:
            self._fused = FusedLookup(self._engine, self.optimizer, self._frozen)
            # A cast or a partial load may keep the tables that a program has.
            self._fused.updater.is_exported = earlier is not None and earlier.updater.is_exported
            self._weights = list(storage.weights)
            self._anchor = self._fused.stepper.anchor
            self._handle = traced.handle_for(self._fused)
            self._handle_number = int(self._handle)

    def _follow_parameters(self) -> None:
        """A parameter may be replaced at any time, as when weights are tied."""
        if self.tables is not None:
            for holder, table in zip(
                holders(self.tables), self._engine.storage.tables, strict=True
            ):
                if holder.weight.shape != (table.rows, table.dim):
                    raise SpecError(
                        f"the parameter of table {table.name!r} now has shape "
                        f"{list(holder.weight.shape)}, not {[table.rows, table.dim]}; to resize a "
                        "table, build a new module"
                    )
            pairs = zip(holders(self.tables), self._engine.storage.weights, strict=True)
            if any(holder.weight is not weight for holder, weight in pairs):
                self.flush()
                self._attach(self._engine.plan, self._engine.storage)

    def _settled(self) -> Storage:
        self._follow_parameters()
        self.flush()
        return self._engine.storage

    @uninterrupted()
    def _apply(self: _Self, fn: _Transform, recurse: bool = True) -> _Self:
        """Behind `.to()` and its kin. Tables and outputs follow a cast; the rest does not."""
        storage, signature = self._settled(), self.signature
        table, output = (
            fn(torch.empty(0, dtype=dtype, device=self._device))
            for dtype in (signature.dtype, signature.output_dtype)
        )
        cast = attrs.evolve(signature, dtype=table.dtype, output_dtype=output.dtype)
        unchanged = cast == signature and table.device == self._device
        plan = self._engine.plan if unchanged else self._plan(cast, table.device)
        was_meta = self._is_meta
        moved = storage.map(
            lambda tensor: memory.converted(tensor, fn, tensor.dtype), weights=False
        )
        if self.tables is None:
            weights = [memory.converted(weight, fn, table.dtype) for weight in storage.weights]
            moved = attrs.evolve(moved, weights=weights)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if not unchanged or moved.step is not storage.step:
            self._attach(plan, moved)
        if was_meta and not self._is_meta:
            self.reset_parameters()  # no parameter loop reaches the state, so it is set here
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in checkpoint.entries(self._settled()).items():
            destination[prefix + key] = tensor if keep_vars else tensor.detach()

    @uninterrupted()
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unclaimed: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unclaimed, error_msgs
        )
        storage = self._settled()
        ours = checkpoint.entries(storage)
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        missing = [prefix + key for key in ours if key not in given]
        unexpected = [
            prefix + key
            for key in given
            if key not in ours and (key.startswith("tables.") or prefix + key in unclaimed)
        ]
        assign = local_metadata.get("assign_to_params_buffers", False)
        problems = checkpoint.mismatches(ours, given, prefix, assign)
        missing_keys += missing
        unexpected_keys += unexpected
        error_msgs += problems
        if problems or ((missing or unexpected) and checkpoint.caller_is_strict()):
            return
        loaded = {
            ours[key]: given[key].detach() for key in ours if key in given and key != "version"
        }
        if assign:
            self._assign(storage, loaded)
            return
        for tensor, value in loaded.items():
            tensor.detach().copy_(value)
        if self._fused is not None:
            self._fused.updater.count += 1

    def _assign(self, storage: Storage, loaded: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Take the loaded tensors as they are. Those that a meta module is not given start new."""
        first_loaded = next(iter(loaded.values()), storage.step)
        device = first_loaded.device
        plan = self._plan(self.signature, device)
        initialisers = dict(self._initialisers(storage))

        def replacement(own: torch.Tensor) -> torch.Tensor:
            if own.is_meta and own not in loaded:
                return initialisers[own](memory.allocate(own.shape, own.dtype, device))
            return memory.adopted(loaded.get(own, own), device)

        assigned = storage.map(replacement)
        # Only parameters may be tied. An update would write any other shared memory twice.
        assigned = _unshared(assigned, weights=self.tables is None)
        if self.tables is not None:
            for holder, weight in zip(holders(self.tables), assigned.weights, strict=True):
                holder.weight = torch.nn.Parameter(weight, holder.weight.requires_grad)
        self._attach(plan, assigned)

    def __getstate__(self) -> dict[str, Any]:
        made_again = ("_engine", "_weights", "_anchor", "_handle", "_handle_number")
        storage = self._settled()
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        kept = {key: value for key, value in state.items() if key not in made_again}
        stored = (checkpoint.VERSION, self.signature, attrs.asdict(storage, recurse=False))
        return {**kept, "_fused": None, "_stored": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, signature, fields = state["_stored"]
        if version > checkpoint.VERSION:
            raise SpecError("this module was pickled by a newer tbegen; upgrade to load it")
        kept = {key: value for key, value in state.items() if key != "_stored"}
        super().__setstate__(kept)  # type: ignore[no-untyped-call]
        storage = Storage(**fields)
        for tensor in checkpoint.entries(storage).values():
            memory.advise_huge_pages(tensor)
        self._attach(self._plan(signature, storage.step.device), storage)


def _unshared(storage: Storage, weights: bool) -> Storage:
    """With a copy in place of each tensor that overlaps an earlier one."""
    taken: list[tuple[int, int]] = []  # sorted ranges of addresses

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta or not tensor.numel():
            return tensor
        begin, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        place = bisect.bisect(taken, (end, 0))
        if place and taken[place - 1][1] > begin:
            return memory.allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
        taken.insert(place, (begin, end))
        return tensor

    return storage.map(own, weights)
