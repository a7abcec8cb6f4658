"""What the classes share."""

import logging
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tbegen.compat.fbgemm.enums import PoolingMode, member_of
from tbegen.compat.fbgemm.recipe import float_dtype
from tbegen.compat.fbgemm.sparse_type import SparseType
from tbegen.errors import SpecError
from tbegen.nn import arguments
from tbegen.spec import Signature, Table

_log = logging.getLogger("tbegen.compat.fbgemm")

# FBGEMM reads these at each call. Here they have chosen the kernels, which a new value would not.
_SETTINGS = (
    *("bounds_check_mode_int", "feature_table_map", "optimizer", "output_dtype", "pooling_mode"),
    *("stochastic_rounding", "use_rowwise_bias_correction", "use_writeback_bwd_prehook"),
    *("weight_decay_mode", "weights_precision"),
)


class Logged(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.uuid = str(uuid.uuid4())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and getattr(self, name, value) != value:
            raise AttributeError(
                f"{name} is fixed when the module is constructed; construct a new one, and copy "
                "the tables across"
            )
        super().__setattr__(name, value)

    def log(self, msg: str) -> None:
        _log.info("[TBE=%s] %s", self.uuid, msg)


class SplitTables(Logged):
    def __init__(
        self,
        embedding_specs: Sequence[Sequence[Any]],
        feature_table_map: Sequence[int] | None,
        weights_precision: SparseType,
        output_dtype: SparseType,
        pooling_mode: PoolingMode,
        backend: str,
    ) -> None:
        super().__init__()
        if not embedding_specs:
            raise SpecError("embedding_specs is empty; describe at least one table")
        if short := [spec for spec in embedding_specs if len(spec) < 2]:
            raise SpecError(f"embedding_specs holds {short[0]!r}; begin each with rows and dim")
        self.embedding_specs = embedding_specs
        self._tables = arguments.named_tables([Table(*spec[:2]) for spec in embedding_specs])
        self.dims = [table.dim for table in self._tables]
        self.feature_table_map = list(arguments.feature_tables(feature_table_map, len(self.dims)))
        self.total_D = sum(self.dims[table] for table in self.feature_table_map)
        self.max_D = max(self.dims)
        self.mixed_D = self.max_D != min(self.dims)
        self.total_hash_size = sum(table.rows for table in self._tables)
        self.total_hash_size_bits = self.total_hash_size.bit_length()
        self.weights_precision = member_of(SparseType, weights_precision, "weights_precision")
        self.output_dtype = member_of(SparseType, output_dtype, "output_dtype").as_int()
        self.pooling_mode = member_of(PoolingMode, pooling_mode, "pooling_mode")
        self.is_nobag = self.pooling_mode == PoolingMode.NONE
        if self.is_nobag and self.mixed_D:
            raise SpecError(
                f"pooling_mode is NONE, which needs one width, but the tables have {self.dims}; "
                "use a module for each width"
            )
        self._signature = Signature(
            None,
            self.pooling_mode.name.lower(),
            dims=self.dims,
            dtype=float_dtype(weights_precision, "weights_precision"),
            output_dtype=float_dtype(output_dtype, "output_dtype"),
            on_bad_index="skip",
        )
        self._backend = backend

    def split_embedding_weights(self) -> list[Tensor]:
        """A live `[rows, dim]` view of each table."""
        raise NotImplementedError

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weight in self.split_embedding_weights():
            weight.uniform_(min_val, max_val)
