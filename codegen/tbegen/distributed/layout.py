"""Where each tensor lies in a flat buffer, and at which rows the buffer is cut."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import attrs
import torch

from tbegen.errors import SpecError


@attrs.frozen(slots=False)
class Layout:
    """Tensors lie end to end with no gaps, and are cut into one piece for each rank."""

    tensor_shapes: tuple[torch.Size, ...]
    order: tuple[int, ...]
    """The tensors' indices, in the order in which they lie."""
    row_cuts: tuple[tuple[int, ...], ...]
    """Piece `p` holds rows `row_cuts[t][p]` to `row_cuts[t][p + 1]` of tensor `t`."""

    @classmethod
    def build(cls, tensor_shapes: Iterable[Sequence[int]], pieces: int) -> "Layout":
        """Cut at the row nearest above each equal share, so no piece is two rows over its share."""
        shapes = _checked(tensor_shapes)
        widths = [_width(shape) for shape in shapes]
        # Widths with more factors of two go first. Wherever the buffer is cut, each tensor then
        # starts as well aligned as its rows are, which CUDA's vector loads need.
        order = sorted(range(len(shapes)), key=lambda t: -(widths[t] & -widths[t]))
        widest = max((w for w, shape in zip(widths, shapes, strict=True) if shape[0]), default=1)
        share = _ceil(sum(shape.numel() for shape in shapes), pieces * widest) * widest
        cuts, start = {}, 0
        for t in order:
            ideal = (_ceil(piece * share - start, widths[t]) for piece in range(pieces + 1))
            cuts[t] = tuple(min(max(row, 0), shapes[t][0]) for row in ideal)
            start += shapes[t].numel()
        return cls(shapes, tuple(order), tuple(cuts[t] for t in range(len(shapes))))

    def with_shapes(self, tensor_shapes: Iterable[Sequence[int]]) -> "Layout":
        """The layout of tensors with other row sizes, cut at the same rows."""
        shapes = _checked(tensor_shapes)
        rows, ours = ([shape[0] for shape in group] for group in (shapes, self.tensor_shapes))
        if rows != ours:
            raise SpecError(f"the companion's tensors have {rows} rows; they must have {ours}")
        return attrs.evolve(self, tensor_shapes=shapes)

    @functools.cached_property
    def offsets(self) -> dict[int, int]:
        """Each tensor's first element."""
        sizes = (self.tensor_shapes[t].numel() for t in self.order)
        return dict(zip(self.order, itertools.accumulate(sizes, initial=0), strict=False))

    @functools.cached_property
    def cuts(self) -> list[int]:
        """Each piece's first element, and then the number of elements."""
        widths = [_width(shape) for shape in self.tensor_shapes]
        return [
            sum(row * width for row, width in zip(rows, widths, strict=True))
            for rows in zip(*self.row_cuts, strict=True)
        ]

    def length(self, joined_axes: Sequence[int]) -> int:
        """The length, equal on all ranks, of pieces joined along mesh axes of these sizes.

        It leaves room for each padded part, so that a part can be a view of the whole.
        """
        length, span = max(end - start for start, end in itertools.pairwise(self.cuts)), 1
        for size in joined_axes:
            firsts = range(0, len(self.cuts) - 1, span * size)
            length += max(self.cuts[p + span * (size - 1)] - self.cuts[p] for p in firsts)
            span *= size
        return length


def _checked(tensor_shapes: Iterable[Sequence[int]]) -> tuple[torch.Size, ...]:
    shapes = tuple(map(torch.Size, tensor_shapes))
    if not shapes:
        raise SpecError("there are no tensors; a DBuffer holds one or more")
    for index, shape in enumerate(shapes):
        if not shape or min(shape) < 0 or not _width(shape):
            raise SpecError(
                f"tensor {index} has shape {list(shape)}; a DBuffer holds tensors of one or more "
                "dimensions whose rows are not empty, so reshape a scalar to [1]"
            )
    return shapes


def _width(shape: torch.Size) -> int:
    return math.prod(shape[1:])


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
