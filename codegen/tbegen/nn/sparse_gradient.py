"""The lookup whose backward gives each table a sparse gradient, for `optimizer=None`."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from tbegen.engine import Batch, Storage
from tbegen.runtime import TableGroup
from tbegen.runtime.autograd import sample_weight_gradient, save_batch, saved_batch
from tbegen.spec import Signature, Table

_BAD_BATCH = "this batch had a bad id or offset, so it has no gradient; look up a valid one"


def sparse_lookup(engine: TableGroup, batch: Batch) -> torch.Tensor:
    output: torch.Tensor = _Function.apply(  # type: ignore[no-untyped-call]
        engine, batch, batch.per_sample_weights, *engine.storage.weights
    )
    return output


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, engine: TableGroup, batch: Batch, *_: torch.Tensor | None
    ) -> torch.Tensor:
        output = engine.lookup(batch)
        save_batch(ctx, batch)
        ctx.engine, ctx.versions = engine, _versions(engine)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        engine, batch, weights_grad = ctx.engine, saved_batch(ctx), None
        engine.wait()  # CUDA reports the lookup's bad input here
        if ctx.needs_input_grad[2]:
            changed = ctx.versions != _versions(engine)
            weights_grad = sample_weight_gradient(engine, batch, grad, changed)
        parts: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in engine.storage.tables]
        signature = engine.plan.signature
        for table, part, rows in _segments(signature, engine.storage, batch, grad):
            if ctx.needs_input_grad[3 + table]:
                parts[table].append(
                    _occurrences(signature, engine.storage.tables[table], part, rows)
                )
        tables = zip(parts, engine.storage.weights, strict=True)
        return None, None, weights_grad, *(_sparse(p, w) if p else None for p, w in tables)


def _versions(engine: TableGroup) -> list[int]:
    return [weight._version for weight in engine.storage.weights]


def _segments(
    signature: Signature, storage: Storage, batch: Batch, grad: torch.Tensor
) -> Iterator[tuple[int, Batch, torch.Tensor]]:
    """For each feature (and rank): its table, its part of the batch, and its gradient rows."""
    features = storage.feature_table_map
    sizes = batch.batch_sizes or [(len(batch.offsets) - 1) // len(features)] * len(features)
    ranks = len(sizes) // len(features)
    bags = [0, *itertools.accumulate(sizes)]
    ids = batch.offsets[bags].tolist()
    if ids[0] != 0 or ids[-1] != len(batch.indices) or bool((batch.offsets.diff() < 0).any()):
        raise ValueError(_BAD_BATCH)

    taken = 0
    for rank, (feature, table) in itertools.product(range(ranks), enumerate(features)):
        at, dim = feature * ranks + rank, storage.tables[table].dim
        span = slice(ids[at], ids[at + 1])
        if signature.pooling == "none":
            rows = grad[span]
        elif batch.batch_sizes:
            rows = grad[taken : taken + sizes[at] * dim].view(sizes[at], dim)
            taken += rows.numel()
        else:
            rows = grad[:, taken : taken + dim]
            taken += dim
        weights = None if batch.per_sample_weights is None else batch.per_sample_weights[span]
        offsets = batch.offsets[bags[at] : bags[at + 1] + 1]
        yield table, Batch(batch.indices[span].long(), offsets, weights), rows


def _occurrences(
    signature: Signature, table: Table, part: Batch, rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids that count, and a gradient row for each."""
    ids, scale = part.indices, part.per_sample_weights
    counts = (ids >= 0) & (ids < table.rows)
    if signature.on_bad_index == "error" and not counts.all():
        raise IndexError(_BAD_BATCH)
    if table.padding_idx is not None:
        counts &= ids != table.padding_idx
    kept = counts.nonzero().squeeze(1)
    sources = kept
    if signature.pooling != "none":
        sources = torch.repeat_interleave(part.offsets.diff().long(), output_size=len(ids))[kept]
    if signature.pooling == "mean":
        rows = rows.float() / sources.bincount(minlength=len(rows)).clamp(min=1).unsqueeze(1)
    values = rows.index_select(0, sources)
    return ids[kept], values if scale is None else values * scale[kept].unsqueeze(1)


def _sparse(parts: list[tuple[torch.Tensor, torch.Tensor]], weight: torch.Tensor) -> torch.Tensor:
    ids, values = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    return torch.sparse_coo_tensor(
        ids.unsqueeze(0), values.to(weight.dtype), weight.shape, check_invariants=False
    )
