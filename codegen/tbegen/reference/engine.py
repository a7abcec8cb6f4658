"""Lookups and updates in float64, on the same storage that generated code uses."""

import math
from collections.abc import Collection, Mapping, Sequence

import attrs
import torch

from tbegen.reference.batch import as_float64, lay_out
from tbegen.reference.rounding import noise, round_to
from tbegen.reference.row_formats import decoded
from tbegen.reference.rows import updated_rows
from tbegen.spec import Signature
from tbegen.spec.engine import Batch, Storage
from tbegen.spec.optimizer import declaration
from tbegen.spec.row_format import row_format


@attrs.frozen(eq=False)
class ReferenceEngine:
    """An `Engine` for storage of any float dtype on any device. It computes on the CPU."""

    signature: Signature
    storage: Storage

    def lookup(self, batch: Batch) -> torch.Tensor:
        layout = lay_out(batch, self.signature, self.storage)
        output = torch.zeros(math.prod(layout.output_shape), dtype=torch.float64)
        for feature in layout.features:
            rows = self.weight_rows(feature.table, feature.ids)
            terms = rows * (feature.sample_weights / feature.divisors)[:, None]
            output.index_add_(0, feature.cells.flatten(), terms.flatten())
        if layout.skipped:
            self.storage.skipped.add_(layout.skipped)
        output = round_to(output.view(layout.output_shape), self.signature.output_dtype, None)
        return output.to(self.storage.weights[0].device)

    def sample_weight_gradient(self, batch: Batch, grad: torch.Tensor) -> torch.Tensor:
        layout = lay_out(batch, self.signature, self.storage)
        flat = layout.flat_gradient(grad)
        result = torch.zeros(len(batch.indices), dtype=torch.float64)
        for feature in layout.features:
            rows = self.weight_rows(feature.table, feature.ids)
            result[feature.positions] = (rows * flat[feature.cells]).sum(-1) / feature.divisors
        return result.float().to(grad.device)

    def update(
        self,
        lookups: Sequence[tuple[Batch, torch.Tensor]],
        hyperparameters: Sequence[float | torch.Tensor],
        frozen: Collection[int],
    ) -> None:
        optimizer = self.signature.optimizer
        if optimizer is None:
            raise ValueError("the signature has optimizer=None, so there is no update to run")
        names = declaration(type(optimizer)).hyperparameters
        if len(hyperparameters) != len(names):
            raise ValueError(f"got {len(hyperparameters)} hyperparameters; pass {list(names)}")
        floats = [float(value) for value in hyperparameters]
        step = int(self.storage.step) + 1
        # Everything that can raise comes before the first write.
        writes = []
        for table, (ids, grad) in enumerate(self.row_gradients(lookups)):
            if table not in frozen and len(ids):
                rows = updated_rows(optimizer, floats, step, grad, self.read_rows(table, ids))
                writes.append((table, ids, self.round_rows(table, ids, step, rows)))
        with torch.no_grad():
            for table, ids, rows in writes:
                for name, tensor in self.tensors(table).items():
                    values = rows[name].reshape(len(ids), *tensor.shape[1:])
                    tensor[ids.to(tensor.device)] = values.to(tensor.device)
        self.storage.step.add_(1)

    def wait(self) -> None:
        """Nothing is ever pending: the reference updates at once."""

    def row_gradients(
        self, lookups: Sequence[tuple[Batch, torch.Tensor]]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each table, the distinct ids that were touched, ascending, and their gradients."""
        tables = self.storage.tables
        ids = [[torch.zeros(0, dtype=torch.int64)] for _ in tables]
        terms = [[torch.zeros(0, table.dim, dtype=torch.float64)] for table in tables]
        for batch, grad in lookups:
            layout = lay_out(batch, self.signature, self.storage)
            flat = layout.flat_gradient(grad)
            for feature in layout.features:
                scale = feature.sample_weights / feature.divisors
                ids[feature.table].append(feature.ids)
                terms[feature.table].append(flat[feature.cells] * scale[:, None])
        gradients = []
        for table, table_ids, table_terms in zip(tables, ids, terms, strict=True):
            distinct, slots = torch.cat(table_ids).unique(return_inverse=True)
            sums = torch.zeros(len(distinct), table.dim, dtype=torch.float64)
            gradients.append((distinct, sums.index_add_(0, slots, torch.cat(table_terms))))
        return gradients

    def weight_rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        """Float64 `[len(ids), dim]`. A pruned row is zeros."""
        storage = self.storage
        weight, dim = storage.weights[table], storage.tables[table].dim
        if not storage.formats:
            return _read(weight, ids)
        if storage.remappings and len(remapping := storage.remappings[table]):
            ids = torch.where(ids < 0, ids, remapping.cpu()[ids])
        kept = (ids >= 0) & (ids < len(weight))
        data = weight[ids[kept].to(weight.device)]
        rows = torch.zeros(len(ids), dim, dtype=torch.float64)
        rows[kept] = decoded(data, row_format(storage.formats[table]), dim)
        return rows

    def tensors(self, table: int) -> dict[str, torch.Tensor]:
        """What is stored for a table: "weight", then its state."""
        return {"weight": self.storage.weights[table], **self.storage.states[table]}

    def read_rows(self, table: int, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Float64 copies of some rows of `tensors(table)`, as `update` sees them."""
        return {name: _read(tensor, ids) for name, tensor in self.tensors(table).items()}

    def round_rows(
        self, table: int, ids: torch.Tensor, step: int, rows: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """`rows` in the dtypes of `tensors(table)`, as update number `step` would store them."""
        seed, table_name = int(self.storage.seed), str(self.storage.tables[table].name)
        if self.storage.row_keys:
            ids = self.storage.row_keys[table].cpu()[ids]
        elif self.storage.first_ids:
            ids = ids + self.storage.first_ids[table]
        rounded = {}
        for stream, (name, tensor) in enumerate(self.tensors(table).items()):
            bits = None
            if self.signature.stochastic_rounding and tensor.element_size() == 2:
                bits = noise(seed, step, table_name, ids, stream, rows[name].shape[1])
            rounded[name] = round_to(rows[name], tensor.dtype, bits)
        return rounded


def _read(tensor: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    rows = as_float64(tensor.detach()[ids.to(tensor.device)])
    return rows if rows.dim() == 2 else rows[:, None]
