"""Lays tables and their optimizer state out in DBuffers, and gives them their first values."""

import hashlib
from collections.abc import Sequence

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tbegen.compiler import Plan
from tbegen.distributed.dbuffer import DBuffer, Flat
from tbegen.spec import Table

# Each block has a generator of its own, so values do not depend on where the table is cut.
_BLOCK_ELEMENTS = 2**18


@attrs.frozen(eq=False)
class ShardedTable:
    """One table's place in buffers that it may share with others."""

    table: Table
    index: int
    weights: DBuffer
    states: dict[str, DBuffer]

    @property
    def row_cuts(self) -> tuple[int, ...]:
        return self.weights.layout.row_cuts[self.index]

    @property
    def local_rows(self) -> range:
        return self.weights.local_rows(self.index)

    def local_weight(self) -> torch.Tensor:
        return self.weights.get_local_tensor(self.index)

    def local_states(self) -> dict[str, torch.Tensor]:
        return {name: state.get_local_tensor(self.index) for name, state in self.states.items()}

    def weight(self) -> DTensor:
        return self.weights.get_dtensor(self.index)

    def state(self) -> dict[str, DTensor]:
        return {name: state.get_dtensor(self.index) for name, state in self.states.items()}

    def draw_weights(self, seed: int) -> None:
        table, rows, weight = self.table, self.local_rows, self.local_weight()
        bound, block_rows = max(table.rows, 1) ** -0.5, max(_BLOCK_ELEMENTS // table.dim, 1)
        generator = torch.Generator(weight.device)
        scratch = weight.new_empty(min(block_rows, table.rows), table.dim)
        for start in range(rows.start - rows.start % block_rows, rows.stop, block_rows):
            digest = hashlib.sha256(ascii((seed, table.name, start)).encode()).digest()
            generator.manual_seed(int.from_bytes(digest[:7], "little"))
            block = scratch[: table.rows - start]
            block.uniform_(-bound, bound, generator=generator)
            part = block[max(rows.start - start, 0) : rows.stop - start]
            weight.narrow(0, max(start - rows.start, 0), len(part)).copy_(part)
        if table.padding_idx is not None and table.padding_idx in rows:
            weight[table.padding_idx - rows.start] = 0


def shard_tables(
    tables: Sequence[Table], plan: Plan, mesh: DeviceMesh, large_table_bytes: int
) -> list[ShardedTable]:
    """A large table has buffers to itself, and so is spread over all ranks. The rest share."""
    dtype = plan.signature.dtype
    large = [t for t in tables if t.rows * t.dim * dtype.itemsize >= large_table_bytes]
    groups = [[table] for table in large] + [[table for table in tables if table not in large]]
    placed: dict[Table, ShardedTable] = {}
    for group in filter(None, groups):
        weights = DBuffer(mesh, [Flat()], [(table.rows, table.dim) for table in group], dtype)
        states = {}
        for name, state in plan.states.items():
            states[name] = weights.companion(
                [state.shape(t.rows, t.dim) for t in group], state.dtype
            )
            states[name].local_buffer.fill_(state.initial_value(plan.signature.optimizer))
        placed |= {table: ShardedTable(table, i, weights, states) for i, table in enumerate(group)}
    return [placed[table] for table in tables]
