"""What a lookup with lazy gradients computes, forward and backward, eager or compiled."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from tbegen.engine import Batch
from tbegen.runtime import gradient_rules, torch_private  # noqa: F401 (it registers the rules)
from tbegen.runtime.gradient import Contents, RowGradient
from tbegen.runtime.gradient_parts import Kind, Origin, Part, Source, origin_of
from tbegen.runtime.group import TableGroup, new_storage
from tbegen.runtime.native import call, padding_rows
from tbegen.runtime.weak import weakly
from tbegen.toolchain import library_for

_readers: "weakref.WeakValueDictionary[int, Reader]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_groups_at_addresses: "weakref.WeakSet[TableGroup]" = weakref.WeakSet()


class Reader:
    """Takes its tables in each call, so it keeps none alive and follows any that is replaced."""

    def __init__(self, origin: Origin, reads_padding: bool = False) -> None:
        self.origin = origin
        self.number = next(_numbers)
        _readers[self.number] = self
        self.tables = origin.tables
        if reads_padding:
            self.tables = [attrs.evolve(table, padding_idx=None) for table in origin.tables]
        self._read_tables = frozenset(origin.feature_table_map)
        self._keywords: dict[str, Any] = {}  # a list takes microseconds to convert
        if list(origin.feature_table_map) != list(range(len(origin.tables))):
            self._keywords["feature_table_map"] = list(origin.feature_table_map)
        if any(table.padding_idx is not None for table in self.tables):
            self._keywords["padding_idx"] = padding_rows(self.tables)

    @functools.cached_property
    def _ops(self) -> Any:
        return library_for(self.origin.plan).ops

    @functools.cached_property
    def _forward(self) -> Any:
        return torch_private.unwrapped(self._ops.forward)

    def read(self, weights: Sequence[Tensor], batch: Batch) -> Tensor:
        tables = [weight.contiguous() for weight in weights]
        if self.origin.backend == "reference":
            return self._group_for(tables).lookup(batch)
        indices, offsets, sample_weights, sizes = batch
        keywords = {**self._keywords, "batch_sizes": sizes} if sizes else self._keywords
        output: Tensor = call(self._forward, tables, indices, offsets, sample_weights, **keywords)
        return output

    def read_for_training(
        self, weights: Sequence[Tensor], batch: Batch, trains_sample_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and max pooling's winners."""
        if self.origin.kind.pooling == "max":
            tables = [weight.contiguous() for weight in weights]
            return self._group_for(tables).winners(batch)
        if trains_sample_weights:  # binding waits for CUDA, which backward must not
            self._group_for([weight.contiguous() for weight in weights]).build()
        return self.read(weights, batch), None

    def sample_weight_gradient(
        self, weights: Sequence[Tensor], batch: Batch, grad: Tensor
    ) -> Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "per_sample_weights has no second derivative; leave create_graph off"
            )
        tables = [weight.contiguous() for weight in weights]
        return self._group_for(tables).sample_weight_gradient(batch, grad)

    def remember(self, batch: Batch, grad: Tensor, winners: Tensor | None) -> Source:
        """With copies, because the caller may reuse any of its buffers before the step."""
        indices, offsets, weights, sizes = batch
        weights = None if weights is None else copy_of(weights.detach())
        copies = Batch(copy_of(indices), copy_of(offsets), weights, sizes)
        return Source(self.origin, copies, copy_of(grad), winners)

    def gradients(self, source: Source, needed: Sequence[bool]) -> list[Tensor | None]:
        """Each table's, if it is needed and a feature reads the table."""
        origin = self.origin
        dtype, device, read = origin.plan.signature.dtype, origin.device, self._read_tables
        return [
            RowGradient((table.rows, table.dim), dtype, device, Contents((Part(source, index),)))
            if needed[index] and index in read
            else None
            for index, table in enumerate(origin.tables)
        ]

    def wait(self) -> None:
        """Raises the bad input that CUDA has found in the lookups of this one's library."""
        if self.origin.backend != "reference":
            call(self._ops.wait)
        for group in list(_groups_at_addresses):
            if group.plan is self.origin.plan:
                group.wait()

    def _group_for(self, tables: Sequence[Tensor]) -> TableGroup:
        """For the ops that need bound tables. The caller keeps these alive during its call."""
        return _group_at(self, *[table.data_ptr() for table in tables])


class BoundReader(Reader):
    """Reads through a module's group, which counts skipped ids and names its tables in errors.

    `follow` is the module's method that binds the group to the tensors that it has now.
    """

    def __init__(self, group: TableGroup, follow: Callable[[], None]) -> None:
        signature, storage = group.signature, group.storage
        kind = Kind(signature.pooling, signature.output_dtype, signature.on_bad_index)
        tables, features = storage.tables, storage.feature_table_map
        super().__init__(Origin(kind, group.plan, group.backend, group.device, tables, features))
        self.group = group
        self.handle = torch.tensor(self.number, device="cpu")
        """A tensor, so that one compiled graph serves every module of the same shape."""
        self.follow_module = weakly(follow)

    def read(self, weights: Sequence[Tensor], batch: Batch) -> Tensor:
        if self._is_bound_to(weights):
            return self.group.lookup(batch)
        return super().read(weights, batch)

    def wait(self) -> None:
        self.group.wait()

    def _group_for(self, tables: Sequence[Tensor]) -> TableGroup:
        return self.group if self._is_bound_to(tables) else super()._group_for(tables)

    def _is_bound_to(self, weights: Sequence[Tensor]) -> bool:
        """A compiled graph may have other tables than its module, as under `functional_call`."""
        own = self.group.storage.weights
        return weights is own or all(
            given is bound or given.data_ptr() == bound.data_ptr()
            for given, bound in zip(weights, own, strict=True)
        )


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def reader_numbered(number: int) -> Reader:
    if (reader := _readers.get(number)) is None:
        raise RuntimeError("the module was moved or deleted before this backward; look up again")
    return reader


def reader_of_table(
    weight: Tensor, pooling: str, padding_idx: int | None, reads_padding: bool, backend: str
) -> Reader:
    return _reader(
        weight.shape, weight.dtype, weight.device, pooling, padding_idx, reads_padding, backend
    )


@functools.lru_cache(maxsize=4096)
def _reader(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    pooling: str,
    padding_idx: int | None,
    reads_padding: bool,
    backend: str,
) -> Reader:
    origin = origin_of(Kind(pooling, dtype, "error"), shape, dtype, device, padding_idx, backend)
    return Reader(origin, reads_padding)


@functools.lru_cache(maxsize=256)
def _group_at(reader: Reader, *addresses: int) -> TableGroup:
    """Bound to addresses and not to tensors, so that it keeps no table alive."""
    origin = reader.origin
    dtype, device = origin.plan.signature.dtype, origin.device
    with torch.inference_mode(False):
        weights = [
            torch_private.at_address(address, (table.rows, table.dim), dtype, device)
            for address, table in zip(addresses, origin.tables, strict=True)
        ]
    storage = new_storage(reader.tables, origin.feature_table_map, weights, None, device)
    _groups_at_addresses.add(group := TableGroup(origin.plan, storage, origin.backend))
    return group
