"""Keeps tables that update inside backward from being trained as replicas, which would drift."""

from torch.nn.parallel import DistributedDataParallel

from tbegen.errors import TrainingError


def refuse_replication() -> None:
    """Call from a training lookup."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None and wrapper.process_group.size() > 1:
        raise TrainingError(
            "a fused TableBatchedEmbedding is inside DistributedDataParallel, where each rank "
            "would train its own copy and the copies would drift apart; use the sharded "
            "module, tbegen.distributed.ShardedEmbedding, or optimizer=None with "
            "tbegen.SparseOptimizer"
        )
