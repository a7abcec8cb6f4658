"""`TableBatchedEmbedding`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import torch

from tbegen import compiler
from tbegen.errors import SpecError
from tbegen.nn import arguments, checkpoint, memory, traced
from tbegen.nn.engines import LazyEngine, target_for
from tbegen.nn.fused import FusedLookup
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.nn.parameters import TableParameters, holders
from tbegen.nn.sparse_gradient import sparse_lookup
from tbegen.spec import Optimizer, Signature, Table
from tbegen.spec.engine import Batch, Storage

_Self = TypeVar("_Self", bound="TableBatchedEmbedding")


class TableBatchedEmbedding(torch.nn.Module):
    """Looks up and pools rows of several tables in one call, and trains them during backward.

    With `optimizer=None` the tables are parameters with sparse gradients instead. The keywords
    are described in docs/embedding.md.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Optimizer | None,
        *,
        pooling: str = "sum",
        feature_table_map: Iterable[int] | None = None,
        enable_async_update: bool = False,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        on_bad_index: str = "error",
        device: torch.device | str | int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        named = arguments.named_tables(tables)
        features = arguments.feature_tables(feature_table_map, len(named))
        device = torch.empty(0, device=device).device
        signature = Signature(
            optimizer,
            pooling,
            enable_async_update,
            dims=[table.dim for table in named],
            dtype=dtype,
            output_dtype=output_dtype,
            stochastic_rounding=stochastic_rounding,
            on_bad_index=on_bad_index,
        )
        self._backend = backend
        plan = self._plan(signature, device)
        self.optimizer = None if optimizer is None else FusedOptimizer(optimizer)
        self._frozen: set[int] = set()
        self._first_seed = memory.draw_seed()

        weights = [memory.allocate((table.rows, table.dim), dtype, device) for table in named]
        weights = list(map(memory.initialise_weight, weights, named))
        self.tables = TableParameters(named, weights) if optimizer is None else None
        states = [memory.new_state(plan.states, optimizer, table, device) for table in named]
        counters = (memory.new_counter(value, device) for value in (0, self._first_seed, 0))
        self._fused: FusedLookup | None = None
        self._attach(plan, Storage(named, features, weights, states, *counters))

    @property
    def signature(self) -> Signature:
        return self._engine.plan.signature

    def forward(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
        *,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> torch.Tensor:
        """Bag `b` of feature `f` is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`."""
        batch = arguments.make_batch(
            indices,
            offsets,
            per_sample_weights,
            batch_size_per_feature_per_rank,
            self._features,
            self._device,
        )
        if torch.compiler.is_compiling() or self._is_meta:
            return self._trace(batch)
        return self._look_up(batch)

    def weights(self) -> list[torch.Tensor]:
        """A live `[rows, dim]` view of each table."""
        return [weight.detach() for weight in self._settled().weights]

    def optimizer_states(self) -> list[dict[str, torch.Tensor]]:
        """Live views of each table's state, by name. `PerRow` state has the shape `[rows]`."""
        return [{k: v.detach() for k, v in state.items()} for state in self._settled().states]

    def skipped_ids(self) -> int:
        """How many ids lookups have left out under `on_bad_index="skip"`."""
        return int(self._settled().skipped)

    def flush(self) -> None:
        """Wait for pending work, and raise its errors."""
        self._engine.wait()

    def freeze(self, table: str | int) -> None:
        """Stop training a table, given by name or index. It is still looked up."""
        self._set_frozen(self._index_of(table), True)

    def unfreeze(self, table: str | int) -> None:
        self._set_frozen(self._index_of(table), False)

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        for index in range(len(self._engine.storage.tables)):
            self._set_frozen(index, not requires_grad)
        return self

    def reset_parameters(self) -> None:
        """Draw new weights, and start the optimizer's state and step again."""
        storage, plan = self._settled(), self._engine.plan
        for table, weight, state in zip(
            storage.tables, storage.weights, storage.states, strict=True
        ):
            memory.initialise_weight(weight.detach(), table)
            for name, tensor in state.items():
                tensor.fill_(plan.states[name].initial_value(plan.signature.optimizer))
        storage.step.zero_()
        storage.skipped.zero_()
        storage.seed.fill_(self._first_seed)

    def extra_repr(self) -> str:
        tables, signature = self._engine.storage.tables, self.signature
        shapes = [f"{table.name!r}: {table.rows} x {table.dim}" for table in tables[:8]]
        shapes += [f"and {len(tables) - 8} more"] if len(tables) > 8 else []
        return (
            f"{', '.join(shapes)}, optimizer={signature.optimizer}, pooling={signature.pooling!r}"
        )

    def _look_up(self, batch: Batch) -> torch.Tensor:
        if self._fused is None:
            self._follow_parameters()
        if not torch.is_grad_enabled():
            return self._engine.get().lookup(batch)
        return sparse_lookup(self._engine, batch) if self._fused is None else self._fused(batch)

    def _trace(self, batch: Batch) -> torch.Tensor:
        output: torch.Tensor
        # Some torch versions answer is_exporting() with True under torch.compile too.
        exporting = torch.compiler._is_exporting_flag or self._is_meta
        if self.tables is None and not exporting:
            anchor = self._anchor if torch.is_grad_enabled() else None
            output = traced.fused_lookup(anchor, self._handle, *batch, self._layout)
        elif self.tables is None:
            output = traced.lookup(self._weights, *batch, self._layout)
        elif exporting or not torch.is_grad_enabled():
            weights = [holder.weight for holder in holders(self.tables)]
            output = traced.lookup(weights, *batch, self._layout)
        else:
            torch._dynamo.graph_break(
                msg="torch.compile cannot produce the sparse gradients of optimizer=None; give "
                "the TableBatchedEmbedding an optimizer, or allow a graph break"
            )
            output = torch._disable_dynamo(self._look_up)(batch)
        return output

    def _plan(self, signature: Signature, device: torch.device) -> compiler.Plan:
        arguments.require_trainable(signature)
        return compiler.plan(attrs.evolve(signature, targets=[target_for(self._backend, device)]))

    def _attach(self, plan: compiler.Plan, storage: Storage) -> None:
        """Start to use these tensors. Everything that is set here is made again in a copy."""
        if self.tables is not None:
            storage = attrs.evolve(storage, weights=[h.weight for h in holders(self.tables)])
        self._engine = LazyEngine(plan, storage, self._backend)
        self._features = len(storage.feature_table_map)
        self._device = storage.step.device
        self._is_meta = storage.step.is_meta
        self._layout = traced.layout_of(plan.signature, storage, self._backend)
        if self._fused is not None:
            self._fused.updater.is_stale = True
        if self.optimizer is not None:
            self._fused = FusedLookup(self._engine, self.optimizer, self._frozen)
            self._weights = list(storage.weights)
            self._anchor = self._fused.stepper.anchor
            self._handle = traced.handle_for(self._fused)

    def _follow_parameters(self) -> None:
        """A parameter may be replaced at any time, as when weights are tied."""
        if self.tables is not None:
            pairs = zip(holders(self.tables), self._engine.storage.weights, strict=True)
            if any(holder.weight is not weight for holder, weight in pairs):
                self.flush()
                self._attach(self._engine.plan, self._engine.storage)

    def _settled(self) -> Storage:
        self._follow_parameters()
        self.flush()
        return self._engine.storage

    def _index_of(self, table: str | int) -> int:
        names = [table.name for table in self._engine.storage.tables]
        if table in names:
            return names.index(str(table))
        if not isinstance(table, str) and table in range(-len(names), len(names)):
            return int(table) % len(names)
        raise SpecError(f"there is no table {table!r}; use an index or one of {names!r:.300}")

    def _set_frozen(self, index: int, frozen: bool) -> None:
        (self._frozen.add if frozen else self._frozen.discard)(index)
        if self.tables is not None:
            weight = holders(self.tables)[index].weight.requires_grad_(not frozen)
            weight.grad = None if frozen else weight.grad

    def _apply(
        self: _Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> _Self:
        """Behind `.to()` and its kin. Tables and outputs follow a cast; state and counters do not."""
        storage, signature = self._settled(), self.signature
        table, output = (
            fn(torch.empty(0, dtype=dtype, device=self._device))
            for dtype in (signature.dtype, signature.output_dtype)
        )
        cast = attrs.evolve(signature, dtype=table.dtype, output_dtype=output.dtype)
        plan = self._plan(cast, table.device)
        was_meta = self._is_meta
        moved = storage.map(
            lambda tensor: memory.converted(tensor, fn, tensor.dtype), weights=False
        )
        if self.tables is None:
            weights = [memory.converted(weight, fn, table.dtype) for weight in storage.weights]
            moved = attrs.evolve(moved, weights=weights)
        super()._apply(fn, recurse)
        if plan.manifest != self._engine.plan.manifest or moved.step is not storage.step:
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
        device = loaded.get(storage.weights[0], storage.weights[0]).device
        plan = self._plan(self.signature, device)
        loaded = {storage.skipped: memory.new_counter(0, device), **loaded}
        assigned = storage.map(lambda tensor: memory.adopted(loaded.get(tensor, tensor), device))
        if self.tables is not None:
            for holder, weight in zip(holders(self.tables), assigned.weights, strict=True):
                holder.weight = torch.nn.Parameter(weight, holder.weight.requires_grad)
        self._attach(plan, assigned)

    def __getstate__(self) -> dict[str, Any]:
        made_again = ("_engine", "_weights", "_anchor", "_handle")
        storage = self._settled()
        kept = {
            key: value for key, value in super().__getstate__().items() if key not in made_again
        }
        stored = (checkpoint.VERSION, self.signature, attrs.asdict(storage, recurse=False))
        return {**kept, "_fused": None, "_stored": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _, signature, fields = state["_stored"]
        super().__setstate__({key: value for key, value in state.items() if key != "_stored"})
        storage = Storage(**fields)
        for tensor in checkpoint.entries(storage).values():
            memory.advise_huge_pages(tensor)
        self._attach(self._plan(signature, storage.step.device), storage)
