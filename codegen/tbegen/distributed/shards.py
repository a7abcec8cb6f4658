"""The rows that one rank owns, bound to generated kernels."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from tbegen.compiler import Plan
from tbegen.engine import Batch, Storage
from tbegen.nn.param_groups import FusedOptimizer
from tbegen.runtime import FusedLookup, TableGroup, memory
from tbegen.spec import Table


class LocalShards:
    """Looks up local ids and, in backward, updates their rows. The caller owns the tensors."""

    def __init__(
        self,
        plan: Plan,
        backend: str,
        tables: Sequence[Table],
        first_ids: Sequence[int],
        feature_table_map: Sequence[int],
        weights: Sequence[torch.Tensor],
        states: Sequence[dict[str, torch.Tensor]],
        seed: int,
    ) -> None:
        assert plan.signature.optimizer is not None
        step, seeded, skipped = (memory.new_counter(n, weights[0].device) for n in (0, seed, 0))
        frozen_steps = [torch.zeros_like(step) for _ in tables if plan.reads_step]
        storage = Storage(
            tables,
            feature_table_map,
            weights,
            states,
            step,
            seeded,
            skipped,
            frozen_steps,
            row_ids=first_ids,
        )
        self.engine = TableGroup(plan, storage, backend)
        self.optimizer = FusedOptimizer(plan.signature.optimizer)
        self.frozen: set[int] = set()
        self.fused = FusedLookup(
            self.engine, self.optimizer, self.frozen.copy, agree=lambda _: None
        )

    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.fused(batch)

    def settled(self) -> Storage:
        """The tensors, once no update is pending."""
        self.engine.wait()
        return self.engine.storage


def shared_seed(group: dist.ProcessGroup, device: torch.device) -> int:
    """The first rank's draw from torch's generator. All ranks draw, to stay in step."""
    seed = memory.new_counter(memory.draw_seed(), device)
    dist.broadcast(seed, group=group, group_src=0)
    return int(seed)
