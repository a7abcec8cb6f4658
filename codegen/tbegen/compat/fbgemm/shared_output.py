"""FBGEMM's `vbe_output`: one buffer that several modules' variable batches are written into."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def write_into(
    buffer: Tensor | None,
    starts: Tensor | None,
    output: Tensor,
    sizes: Sequence[Sequence[int]] | None,
    dims: Sequence[int],
) -> Tensor:
    """Put each block of a variable batch's output at its start in `vbe_output`.

    The result shares the buffer's memory. Its gradient reaches only this output, because other
    modules write their own blocks into the same buffer.
    """
    if buffer is None or starts is None or sizes is None:
        raise ValueError(
            "give vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank together"
        )
    if buffer.dim() != 1 or buffer.dtype != output.dtype:
        raise ValueError(
            f"vbe_output is a {buffer.dtype} tensor of shape {list(buffer.shape)}; use a 1-d "
            f"tensor of {output.dtype}"
        )
    shape = [len(sizes[0]), len(dims)]
    if list(starts.shape) != shape:
        raise ValueError(
            f"vbe_output_offsets has shape {list(starts.shape)}; use [ranks, features], {shape}"
        )
    lengths = [row[r] * dim for r in range(shape[0]) for row, dim in zip(sizes, dims, strict=True)]
    ends = torch.tensor([0, *itertools.accumulate(lengths)]).to(buffer.device, non_blocking=True)
    shifts = (starts.flatten() - ends[:-1]).repeat_interleave(ends.diff(), output_size=sum(lengths))
    places = torch.arange(sum(lengths), device=buffer.device) + shifts
    return buffer.detach().index_copy_(0, places, output)
