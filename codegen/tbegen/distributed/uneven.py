"""A DTensor that knows where its shard starts.

A plain `Shard(0)` DTensor assumes the equal shards of `torch.chunk`. Given others, it gathers and
checkpoints the wrong rows, often without an error.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# With torch's pointwise ops, those that can run on each shard alone.
_LOCAL_OPS = {
    aten._to_copy,
    aten.alias,
    aten.clone,
    aten.copy_,
    aten.detach,
    aten.empty_like,
    aten.fill_,
    aten.full_like,
    aten.ones_like,
    aten.zero_,
    aten.zeros_like,
}


def as_dtensor(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    # A DTensor that is made from a view with a storage offset cannot be copied or pickled.
    tensor = DTensor.from_local(
        local.new_empty([0] * local.ndim), mesh, placements, shape=shape, stride=stride
    )
    tensor._local_tensor = local
    return tensor


class UnevenDTensor(DTensor):
    """Pointwise ops run on the shards. Any other op gathers the tensor, on every rank."""

    _row_cuts: tuple[int, ...]
    """Shard `s` holds rows `_row_cuts[s]` to `_row_cuts[s + 1]`. The last mesh axis cuts first."""

    @classmethod
    def of(cls, plain: DTensor, row_cuts: tuple[int, ...]) -> "UnevenDTensor":
        tensor = cls(plain._local_tensor.new_empty(0), plain._spec, requires_grad=False)
        tensor._local_tensor, tensor._row_cuts = plain._local_tensor, row_cuts
        return tensor

    @property
    def local_rows(self) -> range:
        """The rows that `to_local()` holds."""
        shard = 0
        for axis in reversed(self._cut_axes()):
            shard = shard * self.device_mesh.size(axis) + self.device_mesh.get_local_rank(axis)
        return range(self._row_cuts[shard], self._row_cuts[shard + 1])

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return self._gathered().redistribute(*args, **kwargs)

    if torch.__version__ < "2.12.1":  # which may skip the dispatch of DTensor's subclasses

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            mode = _DispatchUneven()  # type: ignore[no-untyped-call]
            with mode, torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = (args, kwargs or {})
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        first = next(tensor for tensor in tensors if isinstance(tensor, cls))
        if func is aten.new_empty.default and tuple(args[1]) == first.shape:
            func, arguments = aten.empty_like.default, (args[:1], kwargs or {})  # for async_save
        mutates = func._schema.is_mutable
        is_local = func.overloadpacket in _LOCAL_OPS or torch.Tag.pointwise in func.tags
        if any(placement.is_partial() for placement in first.placements):
            is_local = func.overloadpacket in (aten.alias, aten.clone, aten.detach)
        if (
            is_local
            and torch.broadcast_shapes(*(tensor.shape for tensor in tensors)) == first.shape
            and (not mutates or (args[0] is first and "out" not in arguments[1]))
        ):
            local_args, local_kwargs = tree_map_only(torch.Tensor, first._rows_of, arguments)
            result = func(*local_args, **local_kwargs)
            return first if mutates else tree_map_only(torch.Tensor, first._like, result)
        for position, formal in enumerate(func._schema.arguments):
            actual = args[position] if position < len(args) else arguments[1].get(formal.name)
            if formal.alias_info and any(isinstance(leaf, cls) for leaf in tree_leaves(actual)):
                raise NotImplementedError(
                    f"{func} cannot view or change a tensor with uneven shards; use to_local() "
                    "for this rank's rows, or full_tensor() for a copy of all"
                )
        is_mixed = not all(isinstance(tensor, DTensor) for tensor in tensors)
        args, kwargs = tree_map_only(cls, cls.full_tensor if is_mixed else cls._gathered, arguments)
        return func(*args, **kwargs)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        if self.shape[0] and not self.local_rows:
            return []
        offsets = torch.Size([self.local_rows.start] + [0] * (self.ndim - 1))
        return [ChunkStorageMetadata(offsets, self._local_tensor.shape)]

    def __create_write_items__(self, fqn: str, object: Any) -> list[WriteItem]:
        self._raise_if_contains_partial_placements()
        properties = TensorProperties.create_from_tensor(self._local_tensor)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def _cut_axes(self) -> list[int]:
        return [axis for axis, placement in enumerate(self.placements) if placement.is_shard()]

    def _like(self, local: torch.Tensor) -> "UnevenDTensor":
        plain = as_dtensor(local, self.device_mesh, self.placements, self.shape)
        return self.of(plain, self._row_cuts)

    def _rows_of(self, other: torch.Tensor) -> torch.Tensor:
        """The part of an operand that meets this rank's rows."""
        if isinstance(other, UnevenDTensor) and other._cut() == self._cut():
            return other._local_tensor
        whole = other.full_tensor() if isinstance(other, DTensor) else other
        rows = self.local_rows
        return whole.expand(self.shape)[rows.start : rows.stop] if whole.ndim else whole

    def _cut(self) -> tuple[object, ...]:
        return self.device_mesh, self.placements, self._row_cuts, self.ndim

    def _gathered(self) -> DTensor:
        """A broadcast for each shard, since uneven shards would need padding to be gathered."""
        mesh, rows = self.device_mesh, self.local_rows
        whole = self._local_tensor.new_empty(self.shape)
        whole[rows.start : rows.stop] = self._local_tensor
        cuts, placements, axes = self._row_cuts, list(self.placements), self._cut_axes()
        for position, axis in enumerate(axes):
            first = 0
            for outer in reversed(axes[position + 1 :]):
                first = first * mesh.size(outer) + mesh.get_local_rank(outer)
            first *= mesh.size(axis)
            for member in range(mesh.size(axis)):
                part = whole[cuts[first + member] : cuts[first + member + 1]]
                if len(part):
                    dist.broadcast(part, group=mesh.get_group(axis), group_src=member)
            cuts, placements[axis] = cuts[:: mesh.size(axis)], Replicate()
        return as_dtensor(whole, mesh, placements, self.shape)


class _DispatchUneven(TorchDispatchMode):
    """A mode is asked before any tensor's class is."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if UnevenDTensor in types:
            return UnevenDTensor.__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


torch.serialization.add_safe_globals([UnevenDTensor])
