"""Lazy gradients under torch.compile.

A compiled backward can only return tensors. So an op remembers the lookup outside the graph and
returns a token for it, and tokens become a `RowGradient` as they leave the graph.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen.engine import Batch
from tbegen.runtime import torch_private
from tbegen.runtime.gradient import Contents, RowGradient, warn_of_dense
from tbegen.runtime.gradient_parts import Part, Parts, Source, add_to
from tbegen.runtime.lazy_reader import BoundReader, copy_of, reader_numbered, reader_of_table
from tbegen.toolchain.fakes import output_shape

aten = torch.ops.aten

# A replayed CUDA graph would skip the Python in these ops.
_TAGS = (torch.Tag.cudagraph_unsafe,)

_sources: "weakref.WeakKeyDictionary[torch.UntypedStorage, Source]" = weakref.WeakKeyDictionary()


def look_up(
    weights: Sequence[Tensor],
    batch: Batch,
    pooling: str,
    output_dtype: torch.dtype,
    features: Sequence[int],
    handle: Tensor | None,
    padding_idx: int | None = None,
    reads_padding: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Of a module's tables, given its reader's `handle`, or of one table with these keywords."""
    trains = torch.is_grad_enabled()
    sample_weights = batch.per_sample_weights
    output: Tensor
    output, _, _ = _lookup(
        weights,
        batch.indices,
        batch.offsets,
        sample_weights,
        batch.batch_sizes or None,  # autograd would take an empty list for one of tensors
        pooling,
        output_dtype,
        features,
        handle,
        padding_idx,
        reads_padding,
        backend,
        trains,
        trains and sample_weights is not None and sample_weights.requires_grad,
    )
    if trains:
        # AOTAutograd returns a subclass only from a graph that takes one. This comes after the
        # lookup because DistributedDataParallel may cut the graph before it.
        _WITNESS.detach()
    return output


@torch.library.custom_op("tbegen::lazy_lookup", mutates_args=(), tags=_TAGS)
def _lookup(
    weights: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int] | None,
    pooling: str,
    output_dtype: torch.dtype,
    features: Sequence[int],
    handle: Tensor | None,
    padding_idx: int | None,
    reads_padding: bool,
    backend: str,
    trains: bool,
    trains_sample_weights: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, max pooling's winners or an empty tensor, and the reader's number."""
    if handle is None:
        reader = reader_of_table(weights[0], pooling, padding_idx, reads_padding, backend)
    elif isinstance(reader := reader_numbered(int(handle)), BoundReader):
        reader.follow_module()
    batch, winners = Batch(indices, offsets, per_sample_weights, batch_sizes or ()), None
    if trains:
        output, winners = reader.read_for_training(weights, batch, trains_sample_weights)
    else:
        output = reader.read(weights, batch)
    winners = output.new_empty(0, dtype=torch.int32) if winners is None else winners
    return output, winners, torch.tensor(reader.number, device="cpu")


def _fake_lookup(
    weights: Sequence[Tensor], indices: Tensor, offsets: Tensor, _: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    sizes, pooling, dtype, features, *_others, trains, _trains_sample_weights = rest
    dims = [weights[table].shape[1] for table in features]
    shape = output_shape(pooling, dims, indices.shape[0], offsets.shape[0], sizes or ())
    winners = indices.new_empty(shape if trains and pooling == "max" else 0, dtype=torch.int32)
    number = torch.empty((), dtype=torch.int64, device="cpu")
    return indices.new_empty(shape, dtype=dtype), winners, number


@torch.library.custom_op("tbegen::lazy_remember", mutates_args=(), tags=_TAGS)
def _remember(
    reader: Tensor,
    grad: Tensor,
    winners: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int],
) -> Tensor:
    """A token, which keeps the source alive."""
    batch, token = Batch(indices, offsets, per_sample_weights, batch_sizes), grad.new_empty(1)
    winners = None if winners is None else copy_of(winners)  # the graph reuses its buffers
    _sources[token.untyped_storage()] = reader_numbered(int(reader)).remember(batch, grad, winners)
    return token


@torch.library.custom_op("tbegen::lazy_sample_weight_gradient", mutates_args=(), tags=_TAGS)
def _sample_weight_gradient(
    reader: Tensor,
    grad: Tensor,
    weights: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor,
    batch_sizes: Sequence[int],
) -> Tensor:
    batch = Batch(indices, offsets, per_sample_weights, batch_sizes)
    with torch.no_grad():
        return reader_numbered(int(reader)).sample_weight_gradient(weights, batch, grad)


@torch.library.custom_op("tbegen::lazy_add", mutates_args=(), tags=_TAGS)
def _add(dense: Tensor, tokens: Sequence[Tensor], tables: Sequence[int]) -> Tensor:
    total = copy_of(dense)
    add_to(total, _parts(tokens, tables))
    return total


def _parts(tokens: Sequence[Tensor], tables: Sequence[int]) -> Parts:
    pairs = zip(tokens, tables, strict=True)
    return tuple([Part(_sources[token.untyped_storage()], table) for token, table in pairs])


class _Tokens(Tensor):
    """A lazy gradient inside a graph. In `.grad` it would stop a recompilation."""

    tokens: Sequence[Tensor]
    tables: tuple[int, ...]
    __torch_function__ = torch_private.no_torch_function

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, tokens: Sequence[Tensor], tables: Any
    ) -> "_Tokens":
        self: _Tokens = torch_private.without_storage(
            cls, shape, dtype=dtype, device=tokens[0].device
        )
        self.tokens, self.tables = tokens, tables
        vars(self).update({f"token_{index}": token for index, token in enumerate(tokens)})
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"_Tokens(size={tuple(self.shape)}, tables={self.tables})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [f"token_{index}" for index in range(len(self.tokens))], (self.dtype, self.tables)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, _: Any) -> Tensor:
        dtype, tables = context
        return _gradient(shape, dtype, [inner[f"token_{i}"] for i in range(len(inner))], tables)

    def _stable_hash_for_caching(self) -> str:
        """For AOTAutograd's cache, which sees only the witness."""
        return repr(self)

    def plus(self, dense: Tensor) -> Tensor:
        total: Tensor = _add(dense, self.tokens, self.tables)
        return total

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op in (aten.detach.default, aten.alias.default):
            (x,) = args
            return _Tokens(x.shape, x.dtype, x.tokens, x.tables)
        if op is aten.add.Tensor and not kwargs:
            x, y = args if isinstance(args[0], _Tokens) else reversed(args)
            if isinstance(y, _Tokens):
                return _Tokens(x.shape, x.dtype, [*x.tokens, *y.tokens], x.tables + y.tables)
            if isinstance(y, Tensor) and (y.shape, y.dtype) == (x.shape, x.dtype):
                return x.plus(y)

        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [plain(each) for each in value]
            if not isinstance(value, _Tokens):
                return value
            warn_of_dense(str(op.overloadpacket), value.shape)
            return value.plus(value.tokens[0].new_zeros(value.shape, dtype=value.dtype))

        return op(*plain(args), **{name: plain(value) for name, value in (kwargs or {}).items()})


def _gradient(
    shape: Sequence[int], dtype: torch.dtype, tokens: Sequence[Tensor], tables: tuple[int, ...]
) -> Tensor:
    if type(tokens[0]) is not Tensor or tokens[0].is_meta:
        return _Tokens(shape, dtype, tokens, tables)
    return RowGradient(shape, dtype, tokens[0].device, Contents(_parts(tokens, tables)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    weights, *tensors, ctx.batch_sizes, pooling, _, features = inputs[:8]
    winners = output[1] if pooling == "max" else None
    ctx.save_for_backward(output[2], winners, *tensors, *(weights if inputs[-1] else ()))
    read = set(features)
    ctx.tables = [
        (weight.shape, weight.dtype) if weight.requires_grad and index in read else None
        for index, weight in enumerate(weights)
    ]


def _backward(ctx: Any, grad: Tensor, *_: Tensor | None) -> tuple[Any, ...]:
    if torch.is_grad_enabled() and grad.requires_grad:
        raise RuntimeError("a compiled lookup has no second derivative; run it uncompiled")
    reader, winners, indices, offsets, sample_weights, *weights = ctx.saved_tensors
    batch = (indices, offsets, sample_weights, ctx.batch_sizes or ())
    weights_grad = _sample_weight_gradient(reader, grad, weights, *batch) if weights else None
    tokens = [_remember(reader, grad, winners, *batch)] if any(ctx.tables) else []
    grads = [
        None if table is None else _gradient(table[0], table[1], tokens, (index,))
        for index, table in enumerate(ctx.tables)
    ]
    return grads, None, None, weights_grad, *[None] * 10


_lookup.register_fake(_fake_lookup)
_lookup.register_autograd(_backward, setup_context=_save)
_remember.register_fake(lambda _, grad, *__: grad.new_empty(1))
_add.register_fake(lambda dense, *_: dense.new_empty(dense.shape))
_sample_weight_gradient.register_fake(
    lambda _, grad, __, ids, *___: grad.new_empty(ids.shape, dtype=torch.float32)
)

with torch.inference_mode(False):
    _WITNESS = _Tokens((1, 1), torch.float32, [torch.zeros(1, device="cpu")], (0,))
