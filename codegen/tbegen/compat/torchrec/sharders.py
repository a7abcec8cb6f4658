"""The sharders, and the sharded collections that they build."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs
import torch
import torch.distributed as dist
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingType
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, PoolingType
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from tbegen.compat.torchrec import plans
from tbegen.compat.torchrec.features import (
    as_jagged,
    check_ids,
    key_positions,
    mean_divisor,
    with_narrow_ids,
)
from tbegen.compat.torchrec.kernels import PooledLookup, Settings, UnpooledLookup
from tbegen.compat.torchrec.version import require_tested_version
from tbegen.distributed.agreement import raise_everywhere
from tbegen.distributed.shards import shared_seed
from tbegen.errors import SpecError
from tbegen.nn.engines import BACKENDS, target_for
from tbegen.spec import Optimizer, Signature
from tbegen.spec.optimizer import check_optimizer
from tbegen.spec.validation import require_choice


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
                kernel.emb_module.engine.get()  # a failed build, too, is raised on every rank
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


class _Sharder:
    _SHARDING_TYPES: tuple[str, ...]

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        enable_async_update: bool = False,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        allow_untested_version: bool = False,
        **torchrec_keywords: Any,
    ) -> None:
        if not allow_untested_version:
            require_tested_version()
        if torchrec_keywords.get("fused_params"):
            raise SpecError(
                "fused_params configures FBGEMM's kernel; put hyperparameters in the optimizer, "
                "and pass enable_async_update and stochastic_rounding as keywords"
            )
        check_optimizer(optimizer)
        require_choice("backend", backend, BACKENDS)
        super().__init__(**torchrec_keywords)
        self._backend = backend
        # Pooling, widths and dtypes follow from the tables and the plan.
        self._signature = Signature(
            optimizer, "sum", enable_async_update, dims=[1], stochastic_rounding=stochastic_rounding
        )

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(self._SHARDING_TYPES)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"] if sharding_type in self._SHARDING_TYPES else []

    def _settings_for(
        self,
        configs: Sequence[BaseEmbeddingConfig],
        parameters: Mapping[str, torch.nn.Parameter],
        plan: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device,
    ) -> Settings:
        plans.check_plan(configs, parameters, plan, env, self._SHARDING_TYPES)
        signature = attrs.evolve(
            self._signature,
            dims=plans.shard_widths(plan) or self._signature.dims,
            targets=[target_for(self._backend, device)],
        )
        # Forked, so that tables start with the values that TorchRec's own sharder gives them.
        with torch.random.fork_rng(devices=[]):
            seed = 0 if device.type == "meta" else shared_seed(env.process_group, device)
        return Settings(signature, self._backend, seed)


class EmbeddingBagCollectionSharder(_Sharder, embeddingbag.EmbeddingBagCollectionSharder):  # type: ignore[misc]
    """Pass it in `sharders` to `DistributedModelParallel`. See docs/distributed.md."""

    _SHARDING_TYPES = ("table_wise", "row_wise", "column_wise", "table_column_wise")

    def shard(
        self,
        module: Any,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingBagCollection:
        device = device or torch.device("cpu")
        configs, parameters = module.embedding_bag_configs(), self.shardable_parameters(module)
        return ShardedEmbeddingBagCollection(
            self._settings_for(configs, parameters, params, env, device),
            module,
            params,
            env,
            device=device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
            sharded_module_order_overwrite=self._sharded_module_order_overwrite,
        )


class EmbeddingCollectionSharder(_Sharder, embedding.EmbeddingCollectionSharder):  # type: ignore[misc]
    """Pass it in `sharders` to `DistributedModelParallel`. See docs/distributed.md."""

    _SHARDING_TYPES = ("table_wise", "row_wise", "column_wise")

    def shard(
        self,
        module: Any,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingCollection:
        device = device or torch.device("cpu")
        configs, parameters = module.embedding_configs(), self.shardable_parameters(module)
        return ShardedEmbeddingCollection(
            self._settings_for(configs, parameters, params, env, device),
            module,
            params,
            env,
            device=device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            use_index_dedup=self._use_index_dedup,
            module_fqn=module_fqn,
        )
