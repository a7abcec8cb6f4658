"""`TableBatchedEmbedding`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tbegen.compiler import Plan
from tbegen.engine import Batch, Storage
from tbegen.errors import SpecError
from tbegen.nn import arguments, cached
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.nn.quantized import QuantizedEmbedding
from tbegen.nn.stored import StoredTables
from tbegen.runtime import lazy_lookup, lazy_traced, make_batch, torch_private, traced
from tbegen.runtime.batch import check_layout
from tbegen.runtime.cache import STATS
from tbegen.runtime.lazy_reader import BoundReader
from tbegen.spec import Optimizer, Signature, Table
from tbegen.spec.validation import require_choice


class TableBatchedEmbedding(StoredTables):
    """Looks up and pools rows of several tables in one call, and trains them during backward.

    With `optimizer=None` the tables get gradients instead, for an optimizer to step. The keywords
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
        sparse: bool = False,
        grad_scaler: torch.amp.GradScaler | None = None,
        device_cache_bytes: int | None = None,
        device: torch.device | str | int | None = None,
        backend: str = "auto",
    ) -> None:
        require_choice("sparse", sparse, (False, True))
        if sparse and optimizer is not None:
            raise SpecError("sparse=True is about gradients, which need optimizer=None")
        if grad_scaler is not None and optimizer is None:
            raise SpecError(
                "grad_scaler is for tables that update inside backward; with optimizer=None, call "
                "scaler.step() on their optimizer as for any other"
            )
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
        fused = None if optimizer is None else FusedOptimizer(optimizer, grad_scaler)
        self.sparse = sparse
        if device_cache_bytes is not None:
            self._cache_bytes = cached.checked_budget(
                device_cache_bytes, optimizer, backend, device
            )
        super().__init__(named, features, signature, fused, device, backend, sparse)

    def forward(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
        *,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> torch.Tensor:
        """Bag `b` of feature `f` is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`."""
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling:
            self._follow_holders()
        batch = make_batch(
            indices,
            offsets,
            per_sample_weights,
            batch_size_per_feature_per_rank,
            self._features,
            self._device,
        )
        if is_compiling or self._is_meta:
            return self._trace(batch)
        return self._look_up(batch)

    def prefetch(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        *,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Start to bring a coming batch's rows into the device cache, if there is one."""
        if torch.compiler.is_compiling():
            from tbegen.runtime import compiling

            sizes = {"batch_size_per_feature_per_rank": batch_size_per_feature_per_rank}
            compiling.call_uncompiled(self.prefetch, indices, offsets, **sizes)
            return
        self._follow_holders()
        batch = make_batch(
            indices, offsets, None, batch_size_per_feature_per_rank, self._features, self._device
        )
        check_layout(batch, self._features, self.signature.pooling)
        if rows := cached.rows_of(self._group):
            rows.prefetch(batch)

    def stats(self) -> dict[str, int]:
        """The device cache's counts, or zeros if there is none. See docs/device-cache.md."""
        rows = cached.rows_of(self._group)
        return rows.stats() if rows else dict.fromkeys(STATS, 0)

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
        weights = storage.weights
        if any(weight.device != self._device for weight in weights):  # some are behind a cache
            weights = [weight.cpu() for weight in weights]
        return QuantizedEmbedding.from_float(storage.tables, formats, weights, **(same | keywords))

    def _plan(self, signature: Signature, device: torch.device) -> Plan:
        if self.sparse and signature.dtype is torch.float16:
            raise SpecError(
                "sparse=True cannot have float16 tables, because torch cannot accumulate sparse "
                "float16 gradients; use torch.bfloat16, or leave sparse out"
            )
        return super()._plan(signature, device)

    def _attach(self, plan: Plan, storage: Storage) -> None:
        super()._attach(plan, storage)
        reader = vars(self).get("_reader")
        if self._fused is None and (reader is None or reader.group is not self._group):
            self._reader = BoundReader(self._group, self._follow_holders)
            self._feature_tables = list(storage.feature_table_map)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_reader": None}

    def _look_up(self, batch: Batch) -> torch.Tensor:
        if self._fused is not None:
            return self._fused(batch)
        return lazy_lookup.look_up(self._reader, self._group.storage.weights, batch, self.sparse)

    def _look_up_current(self, batch: Batch) -> torch.Tensor:
        self._follow_holders()
        return self._look_up(batch)

    def _trace(self, batch: Batch) -> torch.Tensor:
        from tbegen.runtime import compiling

        exporting = torch_private.is_exporting() or self._is_meta
        if self._fused is not None and not exporting:
            return self._fused.compiled(batch)
        weights: list[torch.Tensor] = [part.weight for part in self._parts]
        if self._fused is not None:
            if not self._is_meta:
                compiling.share_with_program(self._fused.handle_number)
            weights = [weight.detach() for weight in weights]
        elif self.sparse and torch.is_grad_enabled() and not exporting:
            torch_private.graph_break(
                "torch.compile cannot produce the COO gradients of sparse=True; leave that "
                "keyword out, or allow a graph break"
            )
            return compiling.call_uncompiled(self._look_up_current, batch)
        elif not exporting:
            (pooling, dtype, _), handle = self._reader.origin.kind, self._reader.handle
            return lazy_traced.look_up(weights, batch, pooling, dtype, self._feature_tables, handle)
        output: torch.Tensor = traced.lookup(weights, *batch, self._layout)
        return output
