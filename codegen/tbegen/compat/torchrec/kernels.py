"""TorchRec's per-rank lookups, with generated kernels in the place of FBGEMM's."""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbedding,
    BaseBatchedEmbeddingBag,
)
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.embedding_lookup import (
    GroupedEmbeddingsLookup,
    GroupedPooledEmbeddingsLookup,
)
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig, ShardedEmbeddingTable
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from tbegen import compiler
from tbegen.compat.torchrec.optimizer import EmbModule, ShardOptimizer
from tbegen.compat.torchrec.plans import DTYPES
from tbegen.distributed.shards import JointStep, ShardGroup
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.runtime import make_batch, memory, new_storage
from tbegen.runtime.compiling import uncompiled
from tbegen.spec import Signature, Table


@attrs.frozen
class Settings:
    """What all kernels of one sharded module have in common."""

    signature: Signature
    backend: str
    seed: int
    joint: JointStep


class _Kernel(FusedOptimizerModule):  # type: ignore[misc]
    """One group of this rank's shards. A base class from TorchRec has read the group's config."""

    def _bind(self, settings: Settings, pooling: str, device: torch.device) -> None:
        config = self._config
        signature = attrs.evolve(
            settings.signature, pooling=pooling, dtype=DTYPES[config.data_type], **_options(config)
        )
        plan = compiler.plan(signature)
        tables = [
            Table(t.local_rows, t.local_cols, _shard_name(t)) for t in config.embedding_tables
        ]
        weights, parameters = _allocate(config.embedding_tables, signature.dtype, device)
        states = [memory.new_state(plan.states, signature.optimizer, t, device) for t in tables]
        self._pools = pooling != "none"
        storage = new_storage(
            tables,
            self._feature_table_map,
            weights,
            states,
            device,
            seed=settings.seed,
            row_ids=self._row_offset,
        )
        group = ShardGroup(plan, storage, settings.backend, settings.joint)
        assert signature.optimizer is not None
        self._shards = EmbModule(
            group, FusedOptimizer(signature.optimizer, settings.joint.scaling().scaler)
        )
        self._fused = group.fused(self._shards.optimizer)
        self._optim = ShardOptimizer(config, self._shards, self._pg)
        for name, parameter in parameters.items():
            optimizer = ShardOptimizer(config, self._shards, self._pg, name, parameter)
            parameter._in_backward_optimizers = [optimizer]
        self._param_per_table = parameters
        self.init_parameters()

    @property
    def emb_module(self) -> EmbModule:
        return self._shards

    @property
    def fused_optimizer(self) -> ShardOptimizer:
        return self._optim

    @uncompiled
    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        weights = features.weights_or_none() if self._pools else None
        is_variable = self._pools and features.variable_stride_per_key()
        batch = make_batch(
            features.values(),
            features.offsets(),
            weights if weights is not None and weights.is_floating_point() else None,
            features.stride_per_key_per_rank() if is_variable else None,
            len(self._feature_table_map),
            self._shards.group.device,
        )
        return self._fused(batch)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for name, parameter in self._param_per_table.items():
            yield ".".join(filter(None, (prefix, name, "weight"))), parameter

    def flush(self) -> None:
        self._shards.group.wait()

    def purge(self) -> None:
        """Runs before a state dict is loaded, over which no pending update may write."""
        self.flush()


class PooledKernel(_Kernel, BaseBatchedEmbeddingBag):  # type: ignore[misc]
    def __init__(
        self,
        settings: Settings,
        config: GroupedEmbeddingConfig,
        group: dist.ProcessGroup,
        device: torch.device,
        sharding_type: Any,
    ) -> None:
        BaseBatchedEmbeddingBag.__init__(self, config, group, device, sharding_type)
        self._bind(settings, self._pooling.name.lower(), device)  # row-wise means are sums here


class UnpooledKernel(_Kernel, BaseBatchedEmbedding):  # type: ignore[misc]
    def __init__(
        self,
        settings: Settings,
        config: GroupedEmbeddingConfig,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        BaseBatchedEmbedding.__init__(self, config, group, device)
        self._bind(settings, "none", device)


class _Lookup:
    """All of this rank's kernels of one sharding type. Every rank has one, even with no shard."""

    def __init__(self, settings: Settings, **keywords: Any) -> None:
        self._settings = settings
        super().__init__(**keywords)

    @uncompiled
    def forward(self, sparse_features: KeyedJaggedTensor) -> torch.Tensor:
        self._settings.joint.require_scaler()
        output = super().forward(sparse_features)  # type: ignore[misc]
        return self._settings.joint.watched(output)


class PooledLookup(_Lookup, GroupedPooledEmbeddingsLookup):  # type: ignore[misc]
    def _create_embedding_kernel(
        self, config: GroupedEmbeddingConfig, device: Any, pg: Any, sharding_type: Any, *_: Any
    ) -> PooledKernel:
        return PooledKernel(self._settings, config, pg, device, sharding_type)

    def _forward_with_vbe_merging(
        self, features_by_group: list[KeyedJaggedTensor], device: torch.device
    ) -> Any:
        """FBGEMM's kernels write into one shared output. Ours each return their own."""
        splits = self._vbe_splits(features_by_group)
        return self._merge_variable_batch_embeddings(self._forward(features_by_group), splits)


class UnpooledLookup(_Lookup, GroupedEmbeddingsLookup):  # type: ignore[misc]
    def _create_embedding_kernel(
        self, config: GroupedEmbeddingConfig, pg: Any, device: Any, *_: Any
    ) -> UnpooledKernel:
        return UnpooledKernel(self._settings, config, pg, device)


def _options(config: GroupedEmbeddingConfig) -> dict[str, Any]:
    """Those fields of the signature that the plan sets for these tables."""
    given, options = config.fused_params or {}, {}
    if "stochastic_rounding" in given:
        options["stochastic_rounding"] = given["stochastic_rounding"]
    if "output_dtype" in given:
        options["output_dtype"] = given["output_dtype"].as_dtype()
    return options


def _shard_name(shard: ShardedEmbeddingTable) -> str:
    """Rounding noise follows the name, so a table's column shards each need their own."""
    if shard.local_cols == shard.embedding_dim:
        return str(shard.name)
    first = shard.local_metadata.shard_offsets[1]
    return f"{shard.name}[:, {first}:{first + shard.local_cols}]"


def _allocate(
    shards: list[ShardedEmbeddingTable], dtype: torch.dtype, device: torch.device
) -> tuple[list[torch.Tensor], dict[str, TableBatchedEmbeddingSlice]]:
    """Each shard's weights, and for each table one parameter that stacks its local shards."""
    parameters, parts = {}, {}
    for name in dict.fromkeys(shard.name for shard in shards):
        own = [shard for shard in shards if shard.name == name]
        rows, width = [shard.local_rows for shard in own], own[0].local_cols
        flat = memory.allocate([sum(rows) * width], dtype, device)
        parameters[name] = TableBatchedEmbeddingSlice(flat, 0, len(flat), sum(rows), width)
        parts[name] = iter(flat.view(sum(rows), width).split(rows))
    return [next(parts[shard.name]) for shard in shards], parameters
