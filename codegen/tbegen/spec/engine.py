"""The contract between a module and whatever computes for it: generated code or the reference."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import attrs
import torch

from tbegen.spec.table import Table


class Batch(NamedTuple):
    """One lookup's arguments."""

    indices: torch.Tensor
    offsets: torch.Tensor
    per_sample_weights: torch.Tensor | None = None
    batch_sizes: Sequence[int] = ()
    """`batch_size_per_feature_per_rank`, flattened feature by feature; empty if all are equal."""


class TrainingBatch(Batch):
    """A batch whose update will follow, so that an engine may plan it during the lookup.

    The lookup and the update give the same `ticket`. A batch made from this one, as by `_replace`,
    has none, so it cannot be taken for the one that was planned.
    """

    ticket = 0

    @classmethod
    def of(cls, batch: Batch, ticket: int) -> "TrainingBatch":
        made = cls(*batch)
        made.ticket = ticket
        return made


@attrs.frozen(eq=False)
class Storage:
    """The tensors that an engine reads and updates in place."""

    tables: Sequence[Table]
    """Every one of them named."""
    feature_table_map: Sequence[int]
    weights: Sequence[torch.Tensor]
    states: Sequence[dict[str, torch.Tensor]]
    """For each table, the state that the update uses, in the order declared."""
    step: torch.Tensor
    """0-d int64, like `seed` and `skipped`: the number of updates so far."""
    seed: torch.Tensor
    skipped: torch.Tensor
    """How many ids lookups have left out under `on_bad_index="skip"`."""
    row_keys: Sequence[torch.Tensor] = ()
    """If rows are slots: each table's int64 id for each row, which rounding noise follows."""
    first_ids: Sequence[int] = ()
    """If tables are shards: the id of each one's first row, for the same purpose."""
    formats: Sequence[str] = ()
    """If tables are quantised: each one's row format. `weights` are then uint8 `[rows, bytes]`."""
    remappings: Sequence[torch.Tensor] = ()
    """For each quantised table, each id's int32 row, or -1 if it is pruned; or an empty tensor."""
    allow_pruned_ids: bool = False
    """Whether the id -1 is a pruned row of a quantised table, and not a bad id."""

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor], weights: bool = True) -> "Storage":
        """The same tables, with `fn` of each tensor."""
        return Storage(
            self.tables,
            self.feature_table_map,
            [fn(weight) for weight in self.weights] if weights else self.weights,
            [{name: fn(tensor) for name, tensor in state.items()} for state in self.states],
            fn(self.step),
            fn(self.seed),
            fn(self.skipped),
            [fn(keys) for keys in self.row_keys],
            self.first_ids,
            self.formats,
            [fn(remapping) for remapping in self.remappings],
            self.allow_pruned_ids,
        )


class Engine(Protocol):
    """Bad ids raise IndexError and other bad input ValueError, with nothing written."""

    def lookup(self, batch: Batch) -> torch.Tensor:
        """The pooled rows, in the signature's output dtype."""

    def sample_weight_gradient(self, batch: Batch, grad: torch.Tensor) -> torch.Tensor:
        """The float32 gradient of `batch.per_sample_weights`, given the output's."""

    def update(
        self,
        lookups: Sequence[tuple[Batch, torch.Tensor]],
        hyperparameters: Sequence[float | torch.Tensor],
        frozen: Collection[int],
    ) -> None:
        """Advance the step and update each touched row once, except in the `frozen` tables.

        `lookups` pairs each batch with its output's gradient. `hyperparameters` holds the
        optimizer's float fields in the order declared.
        """

    def wait(self) -> None:
        """Finish pending work and raise its errors."""
