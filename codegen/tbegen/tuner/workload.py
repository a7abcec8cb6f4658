"""The tables and ids that variants are timed on."""

from typing import Any

import attrs
import torch

from tbegen.benchmark.peak import require_room
from tbegen.compiler import Plan
from tbegen.compiler.plan import Width
from tbegen.nn import QuantizedEmbedding, TableBatchedEmbedding
from tbegen.runtime import memory
from tbegen.spec import Table
from tbegen.spec.validation import dtype_name
from tbegen.verify.quantized import random_rows

Module = TableBatchedEmbedding | QuantizedEmbedding

DISTRIBUTIONS = ("uniform", "skewed")
BAG_SIZES = (1, 1, 2, 5, 10, 20, 40, 80)
"""The mean for each table."""

_USUAL_ROW_BYTES = 256
_SCATTER = 2_147_483_659  # a prime above any number of rows, so multiplying by it permutes them


@attrs.frozen
class Workload:
    """One width of a plan that has one target."""

    name: str
    plan: Plan
    width: Width
    rows: int
    batch_size: int

    @classmethod
    def beyond_the_caches(cls, name: str, plan: Plan, width: Width) -> "Workload":
        """Larger for more threads, which bring more cache. The emulator gets a token size."""
        (target,) = plan.signature.targets
        if target == "cuda":
            size, bags = min(4 << 30, torch.cuda.mem_get_info()[1] // 16), 16_384
        elif target == "cpu":
            threads = torch.get_num_threads()
            size, bags = max(1 << 30, threads << 26), 1024 * min(threads, 16)
        else:
            size, bags = 1 << 20, 4
        row_bytes = _row_bytes(plan, width)
        rows = max(size // row_bytes // len(BAG_SIZES), 1)
        bags = max(bags * _USUAL_ROW_BYTES // max(row_bytes, _USUAL_ROW_BYTES), 1)
        return cls(name, plan, width, min(rows, 2**31 - 1), bags)

    def capped(self, rows: int | None, batch_size: int | None) -> "Workload":
        return attrs.evolve(
            self,
            rows=min(self.rows, rows or self.rows),
            batch_size=min(self.batch_size, batch_size or self.batch_size),
        )

    def __str__(self) -> str:
        dim, row_format = self.width
        stored = row_format.name if row_format else dtype_name(self.plan.signature.dtype)
        return f"{self.name} {stored} x {dim}"

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.plan.signature.targets == ("cuda",) else "cpu")

    def module(self) -> Module:
        signature, (dim, row_format) = self.plan.signature, self.width
        states = self.plan.states.values()
        row_bytes = _row_bytes(self.plan, self.width)
        row_bytes += sum(torch.Size(s.shape(1, dim)).numel() * s.dtype.itemsize for s in states)
        size = row_bytes * self.rows * len(BAG_SIZES)
        require_room("the tables to tune on", size, self.device, "set --max_rows")
        tables = [Table(self.rows, dim)] * len(BAG_SIZES)
        keywords: dict[str, Any] = {
            "pooling": signature.pooling,
            "output_dtype": signature.output_dtype,
            "on_bad_index": signature.on_bad_index,
            "device": self.device,
            "backend": "cuda-emulator" if "cuda-emulator" in signature.targets else "auto",
        }
        if row_format is None:
            keywords |= {"dtype": signature.dtype}
            keywords |= {"stochastic_rounding": signature.stochastic_rounding}
            return TableBatchedEmbedding(tables, signature.optimizer, **keywords)
        sample = random_rows(row_format, dim, padding=0).to(self.device)
        picks = torch.arange(self.rows, device=self.device) % len(sample)
        rows = [memory.allocate((self.rows, row_bytes), torch.uint8, self.device) for _ in tables]
        rows = [torch.index_select(sample, 0, picks, out=each) for each in rows]
        return QuantizedEmbedding(tables, row_format.name, rows, **keywords)

    def offsets(self) -> torch.Tensor:
        """Of bags with any size up to twice their table's mean."""
        shape = (self.batch_size,)
        sizes = [torch.randint(2 * mean + 1, shape, device=self.device) for mean in BAG_SIZES]
        return torch.nn.functional.pad(torch.cat(sizes).cumsum(0), (1, 0))

    def ids(self, distribution: str, count: int) -> torch.Tensor:
        """Skewed ids follow Zipf's law, with the hot rows scattered over the table."""
        if distribution == "uniform":
            return torch.randint(self.rows, (count,), device=self.device)
        ranks = (self.rows + 1) ** torch.rand(count, dtype=torch.float64, device=self.device)
        return ranks.long() * _SCATTER % self.rows

    def gradient(self, ids: int) -> torch.Tensor:
        signature, dim = self.plan.signature, self.width.dim
        pooled = signature.pooling != "none"
        shape = (self.batch_size, dim * len(BAG_SIZES)) if pooled else (ids, dim)
        return torch.randn(shape, dtype=signature.output_dtype, device=self.device)


def _row_bytes(plan: Plan, width: Width) -> int:
    dim, row_format = width
    return row_format.row_bytes(dim) if row_format else dim * plan.signature.dtype.itemsize
