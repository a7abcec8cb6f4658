"""The methods with which FBGEMM drives and observes its GPU cache, for modules that have none."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

_UVM_STATISTICS = 6


class Cacheless:
    """Every table lies whole where it is computed on: nothing is fetched, and nothing misses."""

    feature_table_map: list[int]
    _miss_counters: ClassVar[int] = 2

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None: ...

    def reset_cache_states(self) -> None: ...

    def reset_cache_miss_counter(self) -> None: ...

    def print_cache_miss_counter(self) -> None: ...

    def reset_uvm_cache_stats(self) -> None: ...

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None: ...

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        return torch.zeros(_UVM_STATISTICS, dtype=torch.int64)

    def get_cache_miss_counter(self) -> Tensor:
        return torch.zeros(self._miss_counters, dtype=torch.int64)

    def get_table_wise_cache_miss(self) -> Tensor:
        return torch.zeros(len(self.feature_table_map), dtype=torch.int64)
