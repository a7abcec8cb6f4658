"""`TableBatchedEmbedding`."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from tbegen.nn import arguments, memory, traced
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.nn.parameters import TableParameters, holder_of, holders
from tbegen.nn.quantized import QuantizedEmbedding
from tbegen.nn.sparse_gradient import sparse_lookup
from tbegen.nn.stored import StoredTables
from tbegen.spec import Optimizer, Signature, Table
from tbegen.spec.engine import Batch, Storage
from tbegen.spec.table import TableIndex

_Self = TypeVar("_Self", bound="TableBatchedEmbedding")

_is_exporting = torch.compiler.is_exporting
if torch.__version__ < "2.13":  # where that may answer True under torch.compile too

    def _is_exporting() -> bool:
        return torch.compiler._is_exporting_flag


class TableBatchedEmbedding(StoredTables):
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
        self._frozen = set()
        self._index_of = TableIndex(table.name for table in named)
        self._first_seed = memory.draw_seed()

        weights = [memory.allocate((table.rows, table.dim), dtype, device) for table in named]
        weights = list(map(memory.initialise_weight, weights, named))
        self.tables = TableParameters(named, weights) if optimizer is None else None
        states = [memory.new_state(plan.states, optimizer, table, device) for table in named]
        step, seed, skipped = (memory.new_counter(n, device) for n in (0, self._first_seed, 0))
        self._fused = None
        self._attach(plan, Storage(named, features, weights, states, step, seed, skipped))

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

    def quantize(self, formats: str | Iterable[str], **keywords: Any) -> QuantizedEmbedding:
        """A copy for serving, in one row format or one for each table. See docs/quantization.md."""
        storage, signature = self._settled(), self.signature
        same = {key: getattr(signature, key) for key in ("pooling", "output_dtype", "on_bad_index")}
        same |= {"feature_table_map": storage.feature_table_map, "backend": self._backend}
        return QuantizedEmbedding.from_float(
            storage.tables, formats, storage.weights, **(same | keywords)
        )

    def freeze(self, table: str | int) -> None:
        """Stop training a table, given by name or index. It is still looked up."""
        self._set_frozen(self._index_of(table), True)

    def unfreeze(self, table: str | int) -> None:
        self._set_frozen(self._index_of(table), False)

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        for index in range(len(self._engine.storage.tables)):
            self._set_frozen(index, not requires_grad)
        return self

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
        from tbegen.nn import compiling

        output: torch.Tensor
        exporting = _is_exporting() or self._is_meta
        if self.tables is None and not exporting:
            anchor = self._anchor if torch.is_grad_enabled() else None
            output, _ = traced.fused_lookup(anchor, self._handle, *batch, self._layout)
        elif self.tables is None:
            if not self._is_meta:
                compiling.share_with_program(self._handle_number)
            output = traced.lookup(self._weights, *batch, self._layout)
        elif exporting or not torch.is_grad_enabled():
            weights = [holder.weight for holder in holders(self.tables)]
            output = traced.lookup(weights, *batch, self._layout)
        else:
            torch._dynamo.graph_break(
                msg="torch.compile cannot produce the sparse gradients of optimizer=None; give "
                "the TableBatchedEmbedding an optimizer, or allow a graph break"
            )
            output = compiling.call_uncompiled(self._look_up, batch)
        return output

    def _set_frozen(self, index: int, frozen: bool) -> None:
        (self._frozen.add if frozen else self._frozen.discard)(index)
        if self.tables is not None:
            table = self._engine.storage.tables[index]
            weight = holder_of(self.tables, index, table).weight.requires_grad_(not frozen)
            weight.grad = None if frozen else weight.grad
