"""`SparseOptimizer`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch

from tbegen import compiler
from tbegen.engine import Batch, Lookup, Step, Storage
from tbegen.errors import SpecError
from tbegen.interrupts import uninterrupted
from tbegen.nn import checkpoint
from tbegen.nn.param_groups import GroupReader, require_hyperparameters
from tbegen.runtime import BACKENDS, TableGroup, memory, target_for
from tbegen.spec import Optimizer, Signature, Table, forms
from tbegen.spec.optimizer import check_optimizer
from tbegen.spec.validation import DTYPES, require_choice

# In each param group, under keys that no field can have.
_SEED, _VERSION = "tbegen.seed", "tbegen.version"
_LAYOUT = 1
_GROUP = {_VERSION: range(1, _LAYOUT + 1), _SEED: forms.INT64}

_Plans = dict[tuple[GroupReader, torch.dtype, torch.device], compiler.Plan]


class SparseOptimizer(torch.optim.Optimizer):
    """Runs a tbegen optimizer's generated update on 2-d parameters that have sparse gradients.

    A param group may set any float field. Each parameter counts its own steps, as in torch.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer: Optimizer,
        *,
        stochastic_rounding: bool = True,
        backend: str = "auto",
    ) -> None:
        check_optimizer(optimizer)
        require_choice("backend", backend, BACKENDS)
        self._template = Signature(
            optimizer, "none", dims=[1], stochastic_rounding=stochastic_rounding
        )
        self._backend = backend
        self._base = GroupReader(optimizer)
        self._readers: list[GroupReader] = []
        self._plans: _Plans = {}
        self._engines: dict[torch.Tensor, TableGroup] = {}
        super().__init__(params, self._base.defaults())

    def __getstate__(self) -> dict[str, Any]:
        own = {key: vars(self)[key] for key in ("_template", "_backend", "_base", "_readers")}
        return {**super().__getstate__(), **own, "_plans": {}, "_engines": {}}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for parameter in group["params"]:
            if parameter.dim() != 2 or parameter.dtype not in DTYPES.values():
                raise SpecError(
                    f"a parameter is {parameter.dtype} of shape {list(parameter.shape)}; pass only "
                    "2-d tables of float32, float16 or bfloat16, and give the rest to torch.optim"
                )
        # A group's first values decide its derived flags, so one group may have momentum alone.
        reader = GroupReader(self._base.changed(group))
        group.setdefault(_SEED, memory.draw_seed())
        group[_VERSION] = _LAYOUT
        self._readers.append(reader)
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Whatever can fail does so before the first table changes.
        updates = []
        for number, group in enumerate(self.param_groups):
            values = self._readers[number].read(group)
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    lookup = _as_lookup(parameter.grad, index, number)
                    updates.append((self._engine(number, index).build(), lookup, values))
        with uninterrupted():
            for engine, lookup, values in updates:
                engine.update([Lookup(*lookup)], Step(values))
        return loss

    def state_dict(self) -> dict[str, Any]:
        for engine in self._engines.values():
            engine.wait()  # CUDA reports a gradient's bad row here
        return super().state_dict()

    @uninterrupted()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, this keeps the state's dtype, and checks that all of it fits first."""
        checkpoint.require_optimizer_layout(state_dict, self._base.defaults())
        groups = state_dict["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise SpecError("the state_dict has other param groups; pass the same parameters")
        readers, states = [], {}
        plans: _Plans = {}
        for number, (saved, own) in enumerate(zip(groups, self.param_groups, strict=True)):
            if problem := forms.misfit(saved, _GROUP, f"group {number} of the state_dict"):
                raise SpecError(
                    f"{problem}; load one that SparseOptimizer saved, in this tbegen or an "
                    "earlier one"
                )
            require_hyperparameters(self._base, saved)
            readers.append(GroupReader(self._base.changed(saved)))
            for index, (key, parameter) in enumerate(
                zip(saved["params"], own["params"], strict=True)
            ):
                given = state_dict["state"].get(key, {})
                if not isinstance(given, Mapping) or given:
                    plan = self._plan(plans, readers[-1], own, parameter)
                    place = f"parameter {index} of group {number}: "
                    states[parameter] = _fitted(given, plan, parameter, place)
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)
        self._readers, self._plans, self._engines = readers, plans, {}

    def _plan(
        self, plans: _Plans, reader: GroupReader, group: dict[str, Any], like: torch.Tensor
    ) -> compiler.Plan:
        """One library for all of a group's widths. `plans` remembers it."""
        key = (reader, like.dtype, like.device)
        if key not in plans or like.shape[1] not in plans[key].signature.dims:
            signature = attrs.evolve(
                self._template,
                optimizer=reader.optimizer,
                dims={p.shape[1] for p in group["params"] if p.dtype == like.dtype},
                dtype=like.dtype,
                output_dtype=like.dtype,
                targets=[target_for(self._backend, like.device)],
            )
            plans[key] = compiler.plan(signature)
        return plans[key]

    def _engine(self, number: int, index: int) -> TableGroup:
        group = self.param_groups[number]
        parameter = group["params"][index]
        state, engine = self.state[parameter], self._engines.get(parameter)
        if engine and _is_current(engine, parameter, state):
            return engine
        plan = self._plan(self._plans, self._readers[number], group, parameter)
        (rows, dim), device = parameter.shape, parameter.device
        if state:
            state.update({name: tensor.to(device) for name, tensor in state.items()})
        else:
            state.update(_new_state(plan, parameter, device))
        storage = Storage(
            tables=[Table(rows, dim, f"table_{index}")],
            feature_table_map=[0],
            weights=[parameter],
            states=[{name: state[name] for name in plan.states}],
            step=state["step"],
            seed=memory.new_counter(group[_SEED], device),
            skipped=memory.new_counter(0, device),
        )
        self._engines[parameter] = TableGroup(plan, storage, self._backend)
        return self._engines[parameter]


def _is_current(engine: TableGroup, parameter: torch.Tensor, state: dict[str, Any]) -> bool:
    table = engine.storage.tables[0]
    if parameter.shape != (table.rows, table.dim):
        raise SpecError(
            f"a parameter changed its shape from {[table.rows, table.dim]} to "
            f"{list(parameter.shape)}; make a new SparseOptimizer for it"
        )
    bound = {**engine.storage.states[0], "step": engine.storage.step}
    moved = engine.device != parameter.device or engine.plan.signature.dtype != parameter.dtype
    return not moved and all(state.get(name) is tensor for name, tensor in bound.items())


def _new_state(
    plan: compiler.Plan, parameter: torch.Tensor, device: torch.device
) -> dict[str, torch.Tensor]:
    table = Table(parameter.shape[0], parameter.shape[1])
    state = memory.new_state(plan.states, plan.signature.optimizer, table, device)
    return {**state, "step": memory.new_counter(0, device)}


def _fitted(
    given: object, plan: compiler.Plan, parameter: torch.Tensor, place: str
) -> dict[str, torch.Tensor]:
    """A copy of the saved state beside its parameter."""
    wanted = _new_state(plan, parameter, torch.device("meta"))
    if not isinstance(given, Mapping) or given.keys() != wanted.keys():
        found = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise SpecError(
            f"{place}the saved state is {found}, and this optimizer's is {list(wanted)}; use the "
            "optimizer that saved it"
        )
    if problems := checkpoint.mismatches(wanted, given, place, assign=True):
        raise SpecError(problems[0])
    if given["step"].is_meta and not parameter.is_meta:
        raise SpecError(f"{place}the saved state is on the meta device; give it values")
    return {
        name: memory.allocate(value.shape, value.dtype, parameter.device).copy_(value)
        for name, value in given.items()
    }


def _as_lookup(grad: torch.Tensor, index: int, group: int) -> tuple[Batch, torch.Tensor]:
    """A sparse gradient is what an unpooled lookup of its ids would send back."""
    if not grad.is_sparse or grad.sparse_dim() != 1:
        raise SpecError(
            f"parameter {index} of group {group} has a gradient that is not sparse by rows; use "
            "nn.Embedding(sparse=True) or optimizer=None, and give other parameters to torch.optim"
        )
    ids = grad._indices()[0]
    offsets = torch.arange(2, device=ids.device) * len(ids)
    return Batch(ids, offsets), grad._values().detach()
