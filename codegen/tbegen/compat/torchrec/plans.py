"""Which TorchRec sharding plans generated kernels can serve."""

import copy
import warnings
from collections.abc import Mapping, Sequence

import torch
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingEnv2D
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, DataType

from tbegen.errors import SpecError
from tbegen.runtime.cache_layout import Placement

DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16, DataType.BF16: torch.bfloat16}
KERNELS = {
    "fused": Placement.DEVICE,
    "fused_uvm": Placement.HOST,
    "fused_uvm_caching": Placement.CACHED,
}


def check_plan(
    configs: Sequence[BaseEmbeddingConfig],
    parameters: Mapping[str, torch.nn.Parameter],
    plan: Mapping[str, ParameterSharding],
    env: ShardingEnv,
    sharding_types: Sequence[str],
) -> None:
    """Looks at the whole plan, so that every rank comes to the same verdict."""
    if isinstance(env, ShardingEnv2D):
        raise SpecError(
            "tbegen's sharders do not support 2-d sharding (DMPCollection); use "
            "DistributedModelParallel, or TorchRec's own sharders"
        )
    for config in configs:
        if config.name not in plan:
            raise SpecError(f"the plan has no entry for table {config.name!r}; add one")
        if plan[config.name].sharding_type == "data_parallel":
            warnings.warn(
                f"table {config.name!r} is data_parallel, so it is a dense parameter: TorchRec's "
                "kernel looks it up and your dense optimizer trains it, not tbegen's",
                stacklevel=2,
            )
            continue
        if problem := _problem(config, plan[config.name], sharding_types):
            raise SpecError(f"tbegen cannot serve table {config.name!r}, because {problem}")
        if hasattr(parameters[config.name], "_optimizer_classes"):
            warnings.warn(
                f"table {config.name!r} is trained by the sharder's optimizer; the one given to "
                "apply_optimizer_in_backward, and its learning rate, are not used",
                stacklevel=2,
            )


def shard_widths(plan: Mapping[str, ParameterSharding]) -> list[int]:
    """The widths on all ranks, so that all of them need the same library."""
    specs = (entry.sharding_spec for entry in plan.values() if entry.compute_kernel in KERNELS)
    return [shard.shard_sizes[1] for spec in specs for shard in spec.shards]


def with_host_shards(plan: Mapping[str, ParameterSharding]) -> dict[str, ParameterSharding]:
    """A ShardedTensor checks each shard's device, and ours in host memory are CPU tensors."""
    result = dict(plan)
    for name, entry in plan.items():
        if KERNELS.get(entry.compute_kernel, Placement.DEVICE) is not Placement.DEVICE:
            result[name] = entry = copy.deepcopy(entry)
            for shard in entry.sharding_spec.shards:
                shard.placement = type(shard.placement)(f"rank:{shard.placement.rank()}/cpu")
    return result


def _problem(
    config: BaseEmbeddingConfig, entry: ParameterSharding, sharding_types: Sequence[str]
) -> str | None:
    if entry.sharding_type not in sharding_types:
        return f"its sharding type is {entry.sharding_type!r}; use one of {list(sharding_types)}"
    if entry.compute_kernel not in KERNELS:
        return (
            f"its compute kernel is {entry.compute_kernel!r}, which is TorchRec's own; set "
            f"compute_kernel in its entry of the plan to one of {list(KERNELS)}, or let the "
            "planner choose"
        )
    if config.data_type not in DTYPES:
        return f"its data type is {config.data_type}; use FP32, FP16 or BF16"
    if entry.output_dtype is not None and entry.output_dtype not in DTYPES:
        return f"its output_dtype is {entry.output_dtype}; use FP32, FP16 or BF16"
    precision = entry.cache_params and entry.cache_params.precision
    if KERNELS[entry.compute_kernel] is Placement.CACHED and precision not in (
        None,
        config.data_type,
    ):
        return f"its cache's precision is {precision}, unlike the table's; leave that out"
    if entry.bounds_check_mode is not None and "FATAL" not in entry.bounds_check_mode.name:
        return "its plan asks that bad ids be let through; leave bounds_check_mode out"
    for option in ("use_virtual_table", "enable_embedding_update", "stash_weights"):
        if getattr(config, option, False):
            return f"it has {option} set; leave that off, or use TorchRec's own sharder"
    return None
