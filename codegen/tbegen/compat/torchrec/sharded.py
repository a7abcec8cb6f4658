"""TorchRec's sharded collections, with our lookups and a check of each batch on all ranks."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.types import ShardingEnv, ShardingType
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, PoolingType
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from tbegen.compat.torchrec.features import (
    as_jagged,
    check_ids,
    key_positions,
    mean_divisor,
    with_narrow_ids,
)
from tbegen.compat.torchrec.kernels import PooledLookup, Settings, UnpooledLookup
from tbegen.distributed.agreement import raise_everywhere
from tbegen.errors import SpecError


class _Sharded(torch.nn.Module):
    """What both sharded collections add to TorchRec's."""

    _lookups: list[Any]
    _env: ShardingEnv
    _device: torch.device
    _table_name_to_config: dict[str, BaseEmbeddingConfig]
    _TAKES_EMPTY_BATCHES = True

    def __init__(self, settings: Settings, *args: Any, **keywords: Any) -> None:
        self._settings = settings
        super().__init__(*args, **keywords)
        self._key_positions: dict[str, int] | None = None
        self._smallest_table: dict[str, BaseEmbeddingConfig] = {}
        for config in sorted(self._table_name_to_config.values(), key=lambda c: -c.num_embeddings):
            self._smallest_table.update(dict.fromkeys(config.feature_names, config))

    def flush(self) -> None:
        """Wait for this rank's pending updates, and raise their errors."""
        for kernel in self._kernels():
            kernel.flush()

    def _kernels(self) -> list[Any]:
        ours = (x for x in self._lookups if isinstance(x, PooledLookup | UnpooledLookup))
        return [kernel for lookup in ours for kernel in lookup._emb_modules]

    def _check_on_all_ranks(self, features: Any) -> None:
        """Before ids are sent: row-wise routing can turn a bad id into another, valid one."""
        error, is_weighted, group = None, False, self._env.process_group
        try:
            for kernel in self._kernels():
                kernel.emb_module.group.build()  # a failed build, too, is raised on every rank
            self._settings.joint.raise_refusal()
            jagged = as_jagged(features)
            positions = key_positions(jagged, self._smallest_table, self._key_positions)
            check_ids(jagged, self._smallest_table)
            if not (self._TAKES_EMPTY_BATCHES or jagged.stride()):
                raise ValueError(
                    "the batch has no samples, which TorchRec's EmbeddingCollection cannot look "
                    "up; pass one sample whose bags are empty"
                )
            is_weighted = jagged.weights_or_none() is not None
        except Exception as caught:
            error = caught
        votes = torch.tensor(
            [error is not None, is_weighted], dtype=torch.int32, device=self._device
        )
        dist.all_reduce(votes, group=group)
        failed, weighted = votes.tolist()
        if failed:
            raise_everywhere(error, group)
        if 0 < weighted < self._env.world_size:
            raise ValueError(
                f"the features have weights on {weighted} of {self._env.world_size} ranks; give "
                "them weights on all ranks, even for an empty batch, or on none"
            )
        self._key_positions = positions


def _lookup_keywords(sharding: Any) -> dict[str, Any]:
    return {
        "grouped_configs": sharding._grouped_embedding_configs,
        "pg": sharding._pg,
        "device": sharding._device,
        "env": sharding._env,
    }


class ShardedEmbeddingBagCollection(_Sharded, embeddingbag.ShardedEmbeddingBagCollection):  # type: ignore[misc]
    _sharding_types: list[str]
    _embedding_shardings: list[Any]
    _embedding_bag_configs: list[BaseEmbeddingConfig]
    _embedding_names: list[str]
    _embedding_dims: list[int]
    _has_mean_pooling_callback: bool
    sharding_type_to_sharding_infos: dict[str, list[Any]]

    def _create_lookups(self) -> None:
        for name, sharding in zip(self._sharding_types, self._embedding_shardings, strict=True):
            kind = ShardingType(name)
            self._lookups.append(
                sharding.create_lookup()
                if kind is ShardingType.DATA_PARALLEL
                else PooledLookup(self._settings, sharding_type=kind, **_lookup_keywords(sharding))
            )

    def input_dist(self, ctx: Any, features: Any) -> Any:
        self._check_on_all_ranks(features)
        # TorchRec releases a caller's ids early only if it is handed the caller's own object.
        fits = all(table.num_embeddings < 2**31 for table in self._embedding_bag_configs)
        if (
            fits
            and isinstance(features, KeyedJaggedTensor)
            and not self._free_features_storage_early
        ):
            features = with_narrow_ids(features)
        if not self._has_mean_pooling_callback:
            return super().input_dist(ctx, features)
        # Row-wise shards return sums. TorchRec's own divisor for them also divides the tables
        # that are sharded in other ways, and counts weights rather than ids.
        summed = {
            name: feature
            for info in self.sharding_type_to_sharding_infos[ShardingType.ROW_WISE.value]
            if (table := info.embedding_config).pooling is PoolingType.MEAN
            for name, feature in zip(table.embedding_names, table.feature_names, strict=True)
        }
        outputs = (self._embedding_names, self._embedding_dims)
        ctx.divisor = mean_divisor(as_jagged(features), *outputs, summed)
        self._has_mean_pooling_callback = False
        try:
            return super().input_dist(ctx, features)
        finally:
            self._has_mean_pooling_callback = True

    def reset_parameters(self) -> None:
        self.flush()
        super().reset_parameters()

    def update_shards(self, *args: Any, **keywords: Any) -> NoReturn:
        raise SpecError(
            "tbegen's tables cannot be resharded in place; save a checkpoint, and load it into a "
            "model that has the new plan"
        )


class ShardedEmbeddingCollection(_Sharded, embedding.ShardedEmbeddingCollection):  # type: ignore[misc]
    _sharding_type_to_sharding: dict[str, Any]
    _TAKES_EMPTY_BATCHES = False

    def _create_lookups(self) -> None:
        for name, sharding in self._sharding_type_to_sharding.items():
            self._lookups.append(
                sharding.create_lookup()
                if ShardingType(name) is ShardingType.DATA_PARALLEL
                else UnpooledLookup(self._settings, **_lookup_keywords(sharding))
            )

    def input_dist(self, ctx: Any, features: Any) -> Any:
        self._check_on_all_ranks(features)
        return super().input_dist(ctx, features)

    def reset_parameters(self) -> None:
        self.flush()
        super().reset_parameters()
