"""`ShardedEmbedding`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import attrs
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from tbegen import compiler
from tbegen.distributed.bucketing import Ownership
from tbegen.distributed.routing import RoutedBatch, routing_group
from tbegen.distributed.shards import LocalShards, shared_seed
from tbegen.distributed.tables import shard_tables
from tbegen.engine import Batch
from tbegen.errors import SpecError
from tbegen.interrupts import uninterrupted
from tbegen.nn import arguments, checkpoint
from tbegen.runtime import make_batch, target_for, torch_private
from tbegen.spec import Optimizer, Signature, Table
from tbegen.spec.optimizer import hyperparameters
from tbegen.spec.table import TableIndex
from tbegen.spec.validation import whole_number

_Self = TypeVar("_Self", bound="ShardedEmbedding")


class ShardedEmbedding(torch.nn.Module):
    """A `TableBatchedEmbedding` whose rows are spread over the ranks of `mesh`.

    Each rank passes its own batch, and gradients are averaged over ranks. Construction, `route`,
    `forward` and backward are collective: every rank does them, in the same order. The keywords
    are described in docs/distributed.md.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Optimizer,
        *,
        mesh: DeviceMesh,
        pooling: str = "sum",
        feature_table_map: Iterable[int] | None = None,
        enable_async_update: bool = False,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        on_bad_index: str = "error",
        backend: str = "auto",
        large_table_bytes: int = 2**26,
    ) -> None:
        super().__init__()
        if not isinstance(mesh, DeviceMesh) or mesh.get_coordinate() is None:
            raise SpecError(f"mesh is {mesh!r}; pass a DeviceMesh that holds this rank")
        if optimizer is None:
            raise SpecError("optimizer is None, but shards are trained in backward; pass one")
        if mesh.ndim > 1 and mesh.size() < dist.get_world_size():
            raise SpecError(f"mesh is {mesh!r}; pass a 1-d mesh, or one that holds all ranks")
        self.mesh = mesh if mesh.ndim == 1 else init_device_mesh(mesh.device_type, (mesh.size(),))
        self._device = torch.empty(0, device=mesh.device_type).device
        self._group = routing_group(self.mesh.get_group(), self._device)
        named = arguments.named_tables(tables)
        features = arguments.feature_tables(feature_table_map, len(named))
        large = whole_number("large_table_bytes", large_table_bytes, 0, 2**63)
        self.signature = Signature(
            optimizer,
            pooling,
            enable_async_update,
            dims=[table.dim for table in named],
            dtype=dtype,
            output_dtype=output_dtype,
            stochastic_rounding=stochastic_rounding,
            on_bad_index=on_bad_index,
            targets=[target_for(backend, self._device)],
        )
        arguments.require_supported(self.signature)
        self._require_equal_on_all_ranks(
            **self.signature.describe(),
            hyperparameters=hyperparameters(optimizer),
            tables=named,
            feature_table_map=features,
            large_table_bytes=large,
        )

        # Owners only add up, in float32. The rank that asked checks ids, divides and casts.
        kernels = attrs.evolve(
            self.signature,
            pooling="none" if pooling == "none" else "sum",
            output_dtype=torch.float32,
            on_bad_index="error",
        )
        plan = compiler.plan(kernels)
        seed = shared_seed(self._group, self._device)
        self._tables = shard_tables(named, plan, self.mesh, large)
        self._index_of = TableIndex(table.name for table in named)
        for table in self._tables:
            table.draw_weights(seed)
        self._ownership = Ownership(
            [named[table] for table in features],
            [self._tables[table].row_cuts for table in features],
            on_bad_index == "skip",
            self._device,
        )
        owned = [features[f] for f in self._ownership.features_of[self._group.rank()]]
        self._shards = LocalShards(
            plan,
            backend,
            [Table(len(t.local_rows), t.table.dim, t.table.name) for t in self._tables],
            [table.local_rows.start for table in self._tables],
            owned * self._group.size(),  # so that ids are used in the order in which they arrive
            [table.local_weight() for table in self._tables],
            [table.local_states() for table in self._tables],
            seed,
        )
        self.optimizer = self._shards.optimizer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def route(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
    ) -> RoutedBatch:
        """Start to send a batch's ids to their owners. Pass the result to `forward` later.

        No row is read until then, so the batch may be routed before earlier ones have trained.
        """

        def prepare() -> Batch:
            self._shards.engine.build()  # a failed build, too, is raised on every rank
            features = len(self._ownership.tables)
            return make_batch(indices, offsets, per_sample_weights, None, features, self._device)

        return RoutedBatch(self._ownership, self._group, self.signature.pooling, prepare)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        indices: torch.Tensor | RoutedBatch,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Takes `TableBatchedEmbedding`'s arguments for this rank's batch, or a `RoutedBatch`."""
        if not isinstance(indices, RoutedBatch):
            routed = self.route(indices, offsets, per_sample_weights)
        elif offsets is not None or per_sample_weights is not None:
            raise TypeError("a RoutedBatch holds its offsets and weights; pass it alone")
        elif indices._ownership is not self._ownership:
            raise ValueError("another module routed this batch; call this module's route()")
        else:
            routed = indices
        output: torch.Tensor = routed._look_up(self._shards)
        self._shards.engine.storage.skipped.add_(routed._buckets.skipped)
        return output.to(self.signature.output_dtype)

    def weights(self) -> list[DTensor]:
        """Each table. `to_local()` is a live view of the rows in `local_rows()`."""
        self.flush()
        return [table.weight() for table in self._tables]

    def optimizer_states(self) -> list[dict[str, DTensor]]:
        """Each table's state, by name, cut at the same rows as its weights."""
        self.flush()
        return [table.state() for table in self._tables]

    def local_rows(self) -> list[range]:
        """The rows of each table that this rank owns."""
        return [table.local_rows for table in self._tables]

    def skipped_ids(self) -> int:
        """How many of this rank's ids lookups have left out under `on_bad_index="skip"`."""
        return int(self._shards.settled().skipped)

    def flush(self) -> None:
        """Wait for this rank's pending work, and raise its errors."""
        self._shards.engine.wait()

    def freeze(self, table: str | int) -> None:
        """Stop training this rank's rows of a table, given by name or index."""
        self._shards.frozen.add(self._index_of(table))

    def unfreeze(self, table: str | int) -> None:
        self._shards.frozen.discard(self._index_of(table))

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        for index in range(len(self._tables)):
            (self.unfreeze if requires_grad else self.freeze)(index)
        return self

    def extra_repr(self) -> str:
        return (
            f"{len(self._tables)} tables on {self._group.size()} ranks, "
            f"optimizer={self.signature.optimizer}, pooling={self.signature.pooling!r}"
        )

    def _require_equal_on_all_ranks(self, **ours: object) -> None:
        everyone = [{name: repr(value) for name, value in ours.items()}] * self._group.size()
        dist.all_gather_object(everyone, everyone[0], self._group)
        for rank, theirs in enumerate(everyone):
            for name, value in theirs.items():
                if value != everyone[0][name]:
                    raise SpecError(
                        f"{name} is {everyone[0][name]:.300} on rank 0 and {value:.300} on rank "
                        f"{rank}; build ShardedEmbedding with the same arguments on every rank"
                    )

    def _entries(self) -> dict[str, torch.Tensor]:
        states: list[dict[str, torch.Tensor]] = [{**table.state()} for table in self._tables]
        whole = attrs.evolve(self._shards.settled(), weights=self.weights(), states=states)
        return checkpoint.entries(whole)

    def _apply(
        self: _Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> _Self:
        probe = fn(torch.empty(0, dtype=self.signature.dtype, device=self._device))
        if (probe.device, probe.dtype) != (self._device, self.signature.dtype):
            raise SpecError(
                f"a ShardedEmbedding cannot become {probe.dtype} on {probe.device}; build it with "
                "that dtype and a mesh on that device, and move or cast only the other modules"
            )
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update((prefix + key, tensor) for key, tensor in self._entries().items())

    @uninterrupted()
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Each entry may be sharded or whole."""
        ours = self._entries()
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        given = checkpoint.upgraded(given, self._shards.settled())
        missing = [prefix + key for key in ours if key not in given]
        unexpected = [prefix + key for key in given if key not in ours]
        problems = checkpoint.mismatches(ours, given, prefix, assign=False)
        missing_keys += missing
        unexpected_keys += unexpected
        error_msgs += problems
        if problems or ((missing or unexpected) and torch_private.caller_is_strict()):
            return
        for key, tensor in ours.items():
            if key in given:
                tensor.copy_(given[key].detach())
        self._shards.engine.note_change()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a ShardedEmbedding cannot be copied or pickled; save its state_dict() with "
            "torch.distributed.checkpoint"
        )
