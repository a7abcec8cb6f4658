"""The inference module's tables: one flat buffer of bytes, its views, and the remappings."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tbegen.compat.fbgemm.base import Logged
from tbegen.compat.fbgemm.enums import EmbeddingLocation, member_of
from tbegen.compat.fbgemm.sparse_type import SparseType
from tbegen.errors import SpecError
from tbegen.nn import arguments
from tbegen.nn.base import Transform
from tbegen.runtime import memory
from tbegen.spec import Table
from tbegen.spec.row_format import row_format
from tbegen.spec.validation import require_choice, whole_number

_Self = TypeVar("_Self", bound="InferenceTables")

Spec = tuple[str, int, int, SparseType, EmbeddingLocation]

_TABLE_ALIGNMENT = 128
_STORED = ("INT2", "INT4", "INT8", "FP8", "FP16", "BF16", "FP32")


def checked_spec(spec: Sequence[Any]) -> Spec:
    if len(spec) != 5:
        raise SpecError(f"embedding_specs holds {spec!r}; use (name, rows, dim, type, location)")
    table = Table(spec[1], spec[2])
    kind = member_of(SparseType, spec[3], "a table's type")
    location = member_of(EmbeddingLocation, spec[4], "a table's location")
    if kind.name not in _STORED:
        raise SpecError(f"a table's type is {kind.name}; use one of {', '.join(_STORED)}")
    if location == EmbeddingLocation.MTIA:
        raise SpecError("a table's location is MTIA; use HOST or DEVICE")
    return spec[0], table.rows, table.dim, kind, location


class InferenceTables(Logged, abc.ABC):
    D_offsets: Tensor
    rows_per_table: Tensor
    original_rows_per_table: Tensor
    index_remappings_array: Tensor
    index_remappings_array_offsets: Tensor
    bounds_check_warning: Tensor
    uvm_size = 0

    def __init__(
        self,
        specs: list[Spec],
        feature_table_map: Sequence[int] | None,
        device: torch.device,
        row_alignment: int | None,
        cacheline_alignment: bool,
        indices_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        if not specs:
            raise SpecError("embedding_specs is empty; list one or more tables")
        self.embedding_specs = specs
        self.feature_names = [spec[0] for spec in specs]
        self.feature_table_map = list(arguments.feature_tables(feature_table_map, len(specs)))
        require_choice("indices_dtype", indices_dtype, (torch.int32, torch.int64))
        self.indices_dtype = indices_dtype
        self.scale_bias_size_in_bytes = 4
        if row_alignment is None:
            row_alignment = 1 if device.type == "cpu" else 16
        self.row_alignment = whole_number("row_alignment", row_alignment, 1, 2**20)
        self.total_D = sum(specs[table][2] for table in self.feature_table_map)
        widest = {k: max((s[2] for s in specs if s[3].name == k), default=0) for k in _STORED}
        self.max_int2_D, self.max_int4_D = widest["INT2"], widest["INT4"]
        self.max_int8_D, self.max_float8_D = widest["INT8"], widest["FP8"]
        self.max_float16_D, self.max_float32_D = widest["FP16"], widest["FP32"]

        self._used_bytes = [row_format(spec[3].value).row_bytes(spec[2]) for spec in specs]
        self._row_bytes = [_rounded_up(size, self.row_alignment) for size in self._used_bytes]
        sizes = [
            _rounded_up(spec[1] * size, _TABLE_ALIGNMENT if cacheline_alignment else 1)
            for spec, size in zip(specs, self._row_bytes, strict=True)
        ]
        *self.weights_physical_offsets, self._size = 0, *itertools.accumulate(sizes)
        self._storage = torch.empty(0, dtype=torch.uint8, device=device)
        self.weight_initialized = False
        self._id_counts = [0] * len(specs)  # of each table's remapping
        self.register_buffer("index_remappings_array", self._numbers([], indices_dtype))
        self.recompute_module_buffers()

    @property
    def current_device(self) -> torch.device:
        return self._storage.device

    @property
    def use_cpu(self) -> bool:
        return self._storage.is_cpu

    @property
    def host_size(self) -> int:
        return self._size if self.use_cpu else 0

    @property
    def dev_size(self) -> int:
        return self._size - self.host_size

    @property
    def weights_host(self) -> Tensor:
        return self._storage[: self.host_size]

    @property
    def weights_dev(self) -> Tensor:
        return self._storage[: self.dev_size]

    @property
    def weights_uvm(self) -> Tensor:
        return self._storage[:0]

    @property
    def weights_physical_placements(self) -> list[EmbeddingLocation]:
        location = EmbeddingLocation.HOST if self.use_cpu else EmbeddingLocation.DEVICE
        return [location] * len(self.embedding_specs)

    @property
    def weights_placements(self) -> Tensor:
        placements = self.weights_physical_placements
        return self._numbers([placements[table] for table in self.feature_table_map], torch.int32)

    @property
    def weights_offsets(self) -> Tensor:
        return self._numbers([self.weights_physical_offsets[t] for t in self.feature_table_map])

    def recompute_module_buffers(self) -> None:
        """The buffers that describe the layout. Despite their names, most are for each feature."""
        features = [self.embedding_specs[table] for table in self.feature_table_map]
        id_counts = [self._id_counts[table] for table in self.feature_table_map]
        buffers = {
            "D_offsets": ([0, *itertools.accumulate(spec[2] for spec in features)], torch.int32),
            "rows_per_table": ([spec[1] for spec in features], torch.int64),
            "weights_tys": ([spec[3].as_int() for spec in features], torch.uint8),
            "index_remappings_array_offsets": (
                [0, *itertools.accumulate(self._id_counts)],
                torch.int64,
            ),
            "original_rows_per_table": (
                [count or spec[1] for count, spec in zip(id_counts, features, strict=True)],
                torch.int64,
            ),
        }
        for name, (values, dtype) in buffers.items():
            self.register_buffer(name, self._numbers(values, dtype))

    def initialize_weights(self) -> None:
        """Allocate the tables as zeros, unless they exist."""
        if not self.weight_initialized:
            self._storage = memory.allocate([self._size], torch.uint8, self.current_device).zero_()
            self.weight_initialized = True
            self._bind()

    def fill_random_weights(self) -> None:
        """Random bytes in place of the codes. Scales and biases stay as they are."""
        self.initialize_weights()
        for codes, _ in self.split_embedding_weights():
            codes.random_()

    def assign_embedding_weights(
        self, q_weight_list: Sequence[tuple[Tensor, Tensor | None]]
    ) -> None:
        targets = self.split_embedding_weights()
        if len(q_weight_list) != len(targets):
            raise SpecError(f"got {len(q_weight_list)} tables; pass each of the {len(targets)}")
        copies = []
        for number, pairs in enumerate(zip(targets, q_weight_list, strict=True)):
            for what, target, source in zip(("codes", "scales and biases"), *pairs, strict=True):
                if not _fits(source, target):
                    needed = "None" if target is None else f"uint8 of shape {list(target.shape)}"
                    raise SpecError(f"the {what} of table {number} do not fit; pass {needed}")
                if target is not None and source is not None:
                    copies.append((target, source))
        for target, source in copies:
            target.copy_(source)

    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        splits = self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))
        return [split[:2] for split in splits]

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Views of whole rows (mode 0), codes and header (1), or codes, scale and bias (2)."""
        self._require_weights()
        mode = whole_number("split_scale_bias_mode", split_scale_bias_mode, 0, 2)
        splits: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for spec, rows, used in zip(
            self.embedding_specs, self._views(self._storage), self._used_bytes, strict=True
        ):
            if mode == 0 or spec[3].is_float():
                splits.append((rows[:, :used] if mode else rows, None, None))
            elif mode == 1:
                splits.append((rows[:, 4:used], rows[:, :4], None))
            else:
                scale, bias = rows[:, :4].view(torch.float16).split(1, dim=1)
                splits.append((rows[:, 4:used], scale, bias))
        return splits

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """Always as an array, which gives the same rows as FBGEMM's hash table."""
        self.set_index_remappings_array(index_remapping)

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        given = [ids for ids in index_remapping if ids is not None]
        if len(index_remapping) != len(self.embedding_specs) or not all(
            ids.dim() == 1 and ids.dtype in (torch.int32, torch.int64) for ids in given
        ):
            raise SpecError(
                "index_remapping must hold None, or a 1-d tensor of int32 or int64, for each of "
                f"the {len(self.embedding_specs)} tables"
            )
        for ids in given:
            if not ids.is_meta and not ids.to(self.indices_dtype).long().equal(ids.long()):
                raise SpecError(
                    f"index_remapping holds a number that {self.indices_dtype} cannot; use a "
                    "stored row, or -1 for a pruned id"
                )
        pieces = [ids.to(self.current_device, self.indices_dtype) for ids in given]
        before = self.index_remappings_array, self._id_counts
        self.index_remappings_array = torch.cat([self._numbers([], self.indices_dtype), *pieces])
        self._id_counts = [0 if ids is None else len(ids) for ids in index_remapping]
        try:
            self._bind()
        except SpecError:
            self.index_remappings_array, self._id_counts = before
            raise
        self.recompute_module_buffers()

    def embedding_inplace_update(
        self,
        update_table_indices: Sequence[int],
        update_row_indices: Sequence[Sequence[int]],
        update_weights: Sequence[Tensor],
    ) -> None:
        """For each table named, replace the stored rows listed with `[rows, bytes]`."""
        tables = self.split_embedding_weights(split_scale_shifts=False)
        given = zip(update_table_indices, update_row_indices, update_weights, strict=True)
        updates = [(table, list(rows), data) for table, rows, data in given if len(rows)]
        for table, rows, data in updates:
            whole_number("one of update_table_indices", table, 0, len(tables) - 1)
            for row in (min(rows), max(rows)):
                whole_number(f"a row of table {table}", row, 0, len(tables[table][0]) - 1)
            least, padded = self._used_bytes[table], self._row_bytes[table]
            is_bytes = data.dtype == torch.uint8 and data.shape[:-1] == (len(rows),)
            if not (is_bytes and least <= data.shape[1] <= padded):
                raise SpecError(
                    f"update_weights for table {table} is {data.dtype} of shape "
                    f"{list(data.shape)}; pass uint8 of shape {[len(rows), padded]}"
                )
        for table, rows, data in updates:
            tables[table][0][rows, : data.shape[1]] = data.to(self.current_device)

    def embedding_inplace_update_internal(
        self,
        update_table_indices: Sequence[int],
        update_row_indices: Sequence[int],
        update_weights: Tensor,
    ) -> None:
        """Replace one row for each table and id, from whole rows laid end to end."""
        remappings, rows = self._remappings(), []
        pieces = update_weights.flatten().split([self._row_bytes[t] for t in update_table_indices])
        for table, id_ in zip(update_table_indices, update_row_indices, strict=True):
            if (remapping := remappings[table]) is None:
                rows.append([id_])
            else:
                whole_number(f"an id of table {table}", id_, 0, len(remapping) - 1)
                rows.append([row] if (row := int(remapping[id_])) >= 0 else [])
        self.embedding_inplace_update(update_table_indices, rows, [data[None] for data in pieces])

    @abc.abstractmethod
    def _bind(self) -> None:
        """Called whenever the storage or a remapping is replaced."""

    def _numbers(self, values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.current_device)

    def _require_weights(self) -> None:
        if not self.weight_initialized:
            raise RuntimeError(
                "the tables have no storage yet; call initialize_weights() or fill_random_weights()"
            )

    def _views(self, storage: Tensor | None) -> list[Tensor]:
        """Each table's `[rows, bytes]`. Without storage, on the meta device."""
        if storage is None:
            storage = torch.empty(self._size, dtype=torch.uint8, device="meta")
        layout = zip(
            self.embedding_specs, self.weights_physical_offsets, self._row_bytes, strict=True
        )
        return [storage[at : at + spec[1] * size].view(spec[1], size) for spec, at, size in layout]

    def _remappings(self) -> list[Tensor | None]:
        pieces = self.index_remappings_array.split(self._id_counts)
        return [ids if len(ids) else None for ids in pieces]

    def _apply(self: _Self, fn: Transform, recurse: bool = True) -> _Self:
        was_meta = self._storage.is_meta
        self._storage = memory.converted(self._storage, fn, torch.uint8)
        super()._apply(  # type: ignore[no-untyped-call]
            lambda tensor: memory.converted(tensor, fn, tensor.dtype), recurse
        )
        if was_meta:
            for tensor in (self._storage, self.index_remappings_array, self.bounds_check_warning):
                tensor.zero_()
        self.recompute_module_buffers()
        self._bind()
        return self


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _fits(source: Tensor | None, target: Tensor | None) -> bool:
    if source is None or target is None:
        return source is target
    sizes = zip(reversed(source.shape), reversed(target.shape), strict=False)
    broadcasts = source.dim() <= 2 and all(given in (1, needed) for given, needed in sizes)
    return broadcasts and source.dtype == torch.uint8
