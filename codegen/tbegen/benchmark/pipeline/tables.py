"""Sharded tables behind one interface, in which routing ids is apart from looking them up."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tbegen.benchmark import torchrec_model
from tbegen.benchmark.batches import Ids
from tbegen.benchmark.contenders import fill_rows
from tbegen.benchmark.pipeline.config import Config
from tbegen.benchmark.pipeline.key_value import key_value_tables
from tbegen.distributed import ShardedEmbedding
from tbegen.spec import Table


class Tables(Protocol):
    def route(self, ids: Ids) -> Any:
        """Start to send the ids to the ranks that own their rows."""

    def look_up(self, routed: Any) -> torch.Tensor:
        """This rank's pooled rows. Their backward trains the tables on the ranks' mean gradient."""

    def flush(self) -> None:
        """Wait for pending updates."""


@contextlib.contextmanager
def open_tables(
    tables: Sequence[Table], config: Config, is_async: bool, device: torch.device
) -> Iterator[Tables]:
    """Every kind starts from the same values."""
    if config.is_key_value:
        with key_value_tables(tables, config.run, is_async, device) as opened:
            yield opened
    else:
        yield (_TorchRec if config.uses_torchrec else _Flat)(tables, config, is_async, device)


class _Flat:
    def __init__(
        self, tables: Sequence[Table], config: Config, is_async: bool, device: torch.device
    ) -> None:
        self._module = module = ShardedEmbedding(
            tables,
            config.run.sparse_optimizer.optimizer,
            mesh=init_device_mesh(device.type, (dist.get_world_size(),)),
            enable_async_update=is_async,
        )
        for index, rows in enumerate(module.local_rows()):
            fill_rows(module.weights()[index].to_local(), tables[index], index, rows.start)

    def route(self, ids: Ids) -> Any:
        return self._module.route(*ids)

    def look_up(self, routed: Any) -> torch.Tensor:
        output: torch.Tensor = self._module(routed)
        return output

    def flush(self) -> None:
        self._module.flush()


class _TorchRec:
    def __init__(
        self, tables: Sequence[Table], config: Config, is_async: bool, device: torch.device
    ) -> None:
        optimizer = config.run.sparse_optimizer.optimizer
        sharder = (
            torchrec_model.our_sharder(optimizer, is_async)
            if config.run.kernel == "tbegen"
            else torchrec_model.stock_sharder(optimizer, device)
        )
        self._names = torchrec_model.names(len(tables))
        self._module = torchrec_model.shard(tables, sharder, config.sharding_type, device).module
        state = self._module.state_dict()
        for index, (name, table) in enumerate(zip(self._names, tables, strict=True)):
            for shard in state[f"embedding_bags.{name}.weight"].local_shards():
                fill_rows(shard.tensor.detach(), table, index, *shard.metadata.shard_offsets)

    def route(self, ids: Ids) -> Any:
        features = torchrec_model.features(self._names, ids)
        context = self._module.create_context()
        # The first wait is for the sizes; it starts to send the ids.
        return context, self._module.input_dist(context, features).wait()

    def look_up(self, routed: Any) -> torch.Tensor:
        context, arriving = routed
        pooled = self._module.compute_and_output_dist(context, arriving.wait()).wait()
        output: torch.Tensor = pooled.values()
        return output

    def flush(self) -> None:
        if hasattr(self._module, "flush"):  # stock TorchRec has nothing pending
            self._module.flush()
