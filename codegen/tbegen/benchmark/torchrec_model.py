"""Tables as a sharded TorchRec collection. TorchRec is imported only when one is made."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from tbegen.benchmark.batches import Ids
from tbegen.benchmark.checkout import Unavailable
from tbegen.benchmark.contenders import fbgemm_optimizer
from tbegen.errors import SpecError
from tbegen.spec import Optimizer, Table


def our_sharder(optimizer: Optimizer, is_async: bool = False) -> Any:
    from tbegen.compat.torchrec import EmbeddingBagCollectionSharder

    return EmbeddingBagCollectionSharder(optimizer, enable_async_update=is_async)


def stock_sharder(optimizer: Optimizer, device: torch.device) -> Any:
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    try:
        keywords = fbgemm_optimizer(optimizer, on_gpu=device.type == "cuda")
    except Unavailable as reason:
        raise SpecError(f"stock TorchRec cannot run, because {reason}; use kernel tbegen") from None
    return EmbeddingBagCollectionSharder(keywords)


def names(count: int) -> list[str]:
    """Of the tables, and of their features."""
    return [f"t{index}" for index in range(count)]


def shard(tables: Sequence[Table], sharder: Any, sharding_type: str, device: torch.device) -> Any:
    """A `DistributedModelParallel`. Whole tables are dealt out to the ranks in turn."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    bags = [
        torchrec.EmbeddingBagConfig(table.rows, table.dim, name, feature_names=[name])
        for name, table in zip(names(len(tables)), tables, strict=True)
    ]
    collection = torchrec.EmbeddingBagCollection(bags, device=torch.device("meta"))
    ranks, place, ways = dist.get_world_size(), getattr(sharding_plan, sharding_type), {}
    for index, bag in enumerate(bags):
        where: Any = {
            "table_wise": {"rank": index % ranks},
            "column_wise": {"ranks": [*range(ranks)]},
        }
        ways[bag.name] = place(**where.get(sharding_type, {}), compute_kernel="fused")
    plan = sharding_plan.construct_module_sharding_plan(
        collection, ways, sharder, device_type=device.type
    )
    return DistributedModelParallel(
        collection, device=device, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def features(keys: list[str], ids: Ids) -> Any:
    """Make it anew for each call, since the object caches what a model works out from it."""
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor(keys, ids.indices, lengths=ids.offsets.diff())
