"""The sharders: what the planner is offered, and the settings of the kernels for a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.types import ParameterSharding, ShardingEnv
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from tbegen.compat.torchrec import plans
from tbegen.compat.torchrec.kernels import Settings
from tbegen.compat.torchrec.sharded import ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
from tbegen.compat.torchrec.version import require_tested_version
from tbegen.distributed.shards import JointStep, shared_seed
from tbegen.errors import SpecError
from tbegen.runtime import BACKENDS, target_for
from tbegen.runtime.scaling import Scaling
from tbegen.spec import Optimizer, Signature
from tbegen.spec.optimizer import check_optimizer
from tbegen.spec.validation import require_choice


class _Sharder:
    _SHARDING_TYPES: tuple[str, ...]
    qcomm_codecs_registry: Any
    shardable_parameters: Any

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        enable_async_update: bool = False,
        stochastic_rounding: bool = True,
        grad_scaler: torch.amp.GradScaler | None = None,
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
        self._backend, self._scaling = backend, Scaling(grad_scaler)
        # Pooling, widths and dtypes follow from the tables and the plan.
        self._signature = Signature(
            optimizer, "sum", enable_async_update, dims=[1], stochastic_rounding=stochastic_rounding
        )

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(self._SHARDING_TYPES)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"] if sharding_type in self._SHARDING_TYPES else []

    def shard(
        self,
        module: Any,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> torch.nn.Module:
        device = device or torch.device("cpu")
        configs, parameters = self._configs_of(module), self.shardable_parameters(module)
        return self._sharded(
            self._settings_for(configs, parameters, params, env, device),
            module,
            params,
            env,
            device=device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
        )

    def _configs_of(self, module: Any) -> Any:
        raise NotImplementedError

    def _sharded(self, *args: Any, **keywords: Any) -> torch.nn.Module:
        raise NotImplementedError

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
        joint = JointStep(env.process_group, device, signature, lambda: self._scaling)
        return Settings(signature, self._backend, seed, joint)


class EmbeddingBagCollectionSharder(_Sharder, embeddingbag.EmbeddingBagCollectionSharder):  # type: ignore[misc]
    """Pass it in `sharders` to `DistributedModelParallel`. See docs/torchrec.md."""

    _SHARDING_TYPES = ("table_wise", "row_wise", "column_wise", "table_column_wise")

    def _configs_of(self, module: Any) -> Any:
        return module.embedding_bag_configs()

    def _sharded(self, *args: Any, **keywords: Any) -> ShardedEmbeddingBagCollection:
        order = self._sharded_module_order_overwrite
        return ShardedEmbeddingBagCollection(
            *args, sharded_module_order_overwrite=order, **keywords
        )


class EmbeddingCollectionSharder(_Sharder, embedding.EmbeddingCollectionSharder):  # type: ignore[misc]
    """Pass it in `sharders` to `DistributedModelParallel`. See docs/torchrec.md."""

    _SHARDING_TYPES = ("table_wise", "row_wise", "column_wise")

    def _configs_of(self, module: Any) -> Any:
        return module.embedding_configs()

    def _sharded(self, *args: Any, **keywords: Any) -> ShardedEmbeddingCollection:
        return ShardedEmbeddingCollection(*args, use_index_dedup=self._use_index_dedup, **keywords)
