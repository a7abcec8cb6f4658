"""The ops that stand for a lookup under torch.compile and torch.export."""

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tbegen.engine import Batch
from tbegen.runtime import lookup_layout
from tbegen.runtime.group import TableGroup
from tbegen.runtime.native import call
from tbegen.runtime.stepping import Stamp

if TYPE_CHECKING:
    from tbegen.runtime.autograd import FusedLookup

# A replayed CUDA graph would skip the Python in these ops, and with it the update.
_TAGS = (torch.Tag.cudagraph_unsafe,)

_lookups: "weakref.WeakValueDictionary[int, FusedLookup]" = weakref.WeakValueDictionary()
_handles = itertools.count()
_serials = itertools.count()
# By the tensor that stands for it. As an output, a ticket would make two equal calls differ.
_stamps: "weakref.WeakKeyDictionary[torch.UntypedStorage, Stamp]" = weakref.WeakKeyDictionary()


def handle_for(fused: "FusedLookup") -> Tensor:
    """A tensor, so that one compiled graph serves every module of the same shape."""
    handle = next(_handles)
    _lookups[handle] = fused
    return torch.tensor(handle, device="cpu")


def fused_of(handle: int) -> "FusedLookup":
    return _lookups[handle]


def layout_of(group: TableGroup) -> str:
    storage = group.storage
    dims = [storage.tables[table].dim for table in storage.feature_table_map]
    keywords = lookup_layout.table_keywords(storage)
    return lookup_layout.encode(group.signature, group.backend, feature_dims=dims, **keywords)


def _fake_output(indices: Tensor, offsets: Tensor, sizes: Sequence[int], layout: str) -> Tensor:
    dims = lookup_layout.decode(layout)["feature_dims"]
    return lookup_layout.fake_output(layout, dims, indices, offsets, sizes)


@torch.library.custom_op("tbegen::lookup", mutates_args=(), tags=_TAGS)
def lookup(
    weights: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int] | None,  # AOTInductor passes an empty list as None
    layout: str,
) -> Tensor:
    """Refers to no module, so a saved program runs wherever tbegen is imported."""
    dims = tuple(weight.shape[1] for weight in weights)
    fields = lookup_layout.decode(layout)
    library = lookup_layout.library(layout, weights[0].device, dims, weights[0].dtype)
    output: Tensor = call(
        library.ops.forward,
        weights,
        indices,
        offsets,
        per_sample_weights,
        feature_table_map=fields["feature_table_map"],
        padding_idx=fields["padding_idx"],
        batch_sizes=batch_sizes or (),
    )
    return output


@torch.library.custom_op("tbegen::fused_lookup", mutates_args=(), tags=_TAGS)
def fused_lookup(
    anchor: Tensor | None,
    handle: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int],
    layout: str,
    is_float16_autocast: bool,
    is_replica: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and a stamp of the rows that it read. `anchor` is None when gradients are off."""
    fused, batch = _lookups[int(handle)], Batch(indices, offsets, per_sample_weights, batch_sizes)
    fused.before_traced_lookup()
    if anchor is None:
        return fused.group.lookup(batch), torch.tensor(fused.group.version, device="cpu")
    output, seen = fused.forward(batch, is_float16_autocast, is_replica)
    stamp = torch.tensor(seen.version, device="cpu")
    _stamps[stamp.untyped_storage()] = seen
    return output, stamp


@torch.library.custom_op("tbegen::stash", mutates_args=(), tags=_TAGS)
def stash(
    handle: Tensor,
    stamp: Tensor,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: Sequence[int],
    serial: int,
) -> Tensor:
    """`serial` keeps the compiler from merging two equal stashes, and halving the gradient."""
    # Copies, because compiled code reuses its buffers before the update runs.
    weights = None if per_sample_weights is None else per_sample_weights.clone()
    copies = Batch(indices.clone(), offsets.clone(), weights, batch_sizes)
    grad = grad.clone(memory_format=torch.contiguous_format)
    fused = _fused_for_backward(handle)
    return fused.stepper.stash(fused.backward(_stamp_of(stamp), copies, grad))


@torch.library.custom_op("tbegen::sample_weight_gradient", mutates_args=(), tags=_TAGS)
def sample_weight_gradient(
    handle: Tensor,
    stamp: Tensor,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor,
    batch_sizes: Sequence[int],
) -> Tensor:
    batch = Batch(indices, offsets, per_sample_weights, batch_sizes)
    with torch.no_grad():
        return _fused_for_backward(handle).sample_weight_gradient(_stamp_of(stamp), batch, grad)


def _stamp_of(tensor: Tensor) -> Stamp:
    """Saved-tensor hooks may have copied the tensor, which then tells only the version."""
    return _stamps.get(tensor.untyped_storage()) or Stamp(int(tensor))


def _fused_for_backward(handle: Tensor) -> "FusedLookup":
    if (fused := _lookups.get(int(handle))) is None:
        raise RuntimeError("the module was moved or deleted before this backward; look up again")
    return fused


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, handle, indices, offsets, per_sample_weights, ctx.batch_sizes, *_ = inputs
    ctx.save_for_backward(handle, output[1], indices, offsets, per_sample_weights)


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Any, ...]:
    handle, stamp, *tensors = ctx.saved_tensors
    weights_grad = None
    if ctx.needs_input_grad[4]:
        weights_grad = sample_weight_gradient(handle, stamp, grad, *tensors, ctx.batch_sizes)
    anchor_grad = stash(handle, stamp, grad, *tensors, ctx.batch_sizes, next(_serials))
    return anchor_grad, None, None, None, weights_grad, None, None, None, None


lookup.register_fake(
    lambda _, ids, offsets, __, sizes, layout: _fake_output(ids, offsets, sizes, layout)
)
fused_lookup.register_fake(
    lambda _, handle, ids, offsets, __, sizes, layout, *___: (
        _fake_output(ids, offsets, sizes, layout),
        torch.empty_like(handle),
    )
)
fused_lookup.register_autograd(_backward, setup_context=_save)
stash.register_fake(lambda _, __, grad, *___: grad.new_empty((), dtype=torch.float32))
sample_weight_gradient.register_fake(
    lambda _, __, grad, ids, *___: grad.new_empty(ids.shape, dtype=torch.float32)
)
