"""tbegen and its peers behind one interface."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from tbegen import compiler, optim
from tbegen.benchmark.bare_loop import BareLoop
from tbegen.benchmark.batches import Ids
from tbegen.benchmark.checkout import Checkout, Setup, Unavailable
from tbegen.errors import BuildError
from tbegen.nn import SparseOptimizer, TableBatchedEmbedding, convert
from tbegen.spec import Optimizer, Signature, Table
from tbegen.spec.state import State

_THIS_CHECKOUT = Checkout()
_PATTERN_ROWS = 4099
_FBGEMM_OPTIMIZERS = {
    optim.SGD: "EXACT_SGD",
    optim.Adagrad: "EXACT_ADAGRAD",
    optim.RowwiseAdagrad: "EXACT_ROWWISE_ADAGRAD",
    optim.Adam: "ADAM",
}
_TORCH_OPTIMIZERS: dict[type, Callable[..., torch.optim.Optimizer]] = {
    optim.SGD: torch.optim.SGD,
    optim.Adagrad: torch.optim.Adagrad,
    optim.Adam: torch.optim.SparseAdam,
}


@attrs.frozen
class Contender:
    weights: Sequence[torch.Tensor]
    forward: Callable[..., Any]
    arguments: Callable[[Ids], Sequence[Any]] = tuple
    """What `forward` takes for a batch; made before the clock starts."""
    optimizer: torch.optim.Optimizer | None = None
    """None if backward updates the tables."""
    substitute: str = ""
    """The optimizer that it runs, if that is not the one asked for."""
    is_peer: bool = False
    backward: Callable[[Any, torch.Tensor], object] = torch.Tensor.backward
    computes: bool = True
    """False if it only moves memory, and has no result to check."""
    clips: bool = False

    def run_optimizer(self) -> None:
        if self.optimizer is not None:
            if self.clips:  # a limit that is never reached costs as much as any other
                torch.nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 1e30)
            # The default, without a warning.
            with torch.sparse.check_sparse_tensor_invariants(False):
                self.optimizer.step()


def fused(setup: Setup, checkout: Checkout = _THIS_CHECKOUT) -> Contender:
    module = checkout.module(setup)
    return Contender(module.weights(), module, is_peer=checkout != _THIS_CHECKOUT)


def bare_loop(setup: Setup) -> Contender:
    if setup.device.type != "cpu":
        raise Unavailable("it runs on the CPU only")
    try:
        loop = BareLoop(setup.tables, setup.dtype, states_of(setup))
    except BuildError as error:
        raise Unavailable(str(error)) from None
    return Contender(
        [], loop.read, loop.prepare, is_peer=True, backward=loop.rewrite, computes=False
    )


def unfused(setup: Setup, clips: bool = False) -> Contender:
    module = TableBatchedEmbedding(
        setup.tables,
        None,
        pooling=setup.pooling,
        dtype=setup.dtype,
        device=setup.device,
        backend=setup.backend,
    )
    optimizer = SparseOptimizer(module.parameters(), setup.optimizer, backend=setup.backend)
    return Contender(module.weights(), module, optimizer=optimizer, clips=clips)


def stock_torch(setup: Setup) -> Contender:
    bags = _Bags(setup)
    settings = _plain_settings(setup.optimizer)
    make = _TORCH_OPTIMIZERS.get(type(setup.optimizer))
    if type(setup.optimizer) is optim.AdamW:
        return bags.contender(torch.optim.SparseAdam(bags.parameters()), substitute="SparseAdam")
    if make is None or settings is None:
        return bags.contender(torch.optim.SGD(bags.parameters(), lr=0.01), substitute="SGD")
    return bags.contender(make(bags.parameters(), **settings))


def torch_with_sparse_optimizer(setup: Setup) -> Contender:
    bags = _Bags(setup)
    optimizer = SparseOptimizer(bags.parameters(), setup.optimizer, backend=setup.backend)
    return bags.contender(optimizer)


def converted(setup: Setup) -> Contender:
    bags = convert(_Bags(setup, sparse=False), backend=setup.backend)
    optimizer = SparseOptimizer(bags.parameters(), setup.optimizer, backend=setup.backend)
    return bags.contender(optimizer)


def dense_torch(setup: Setup) -> Contender:
    kind, settings = type(setup.optimizer), _plain_settings(setup.optimizer)
    if settings is None or not hasattr(torch.optim, kind.__name__):
        raise Unavailable(f"it has no fused {kind.__name__} like this one")
    bags, make = _Bags(setup, sparse=False), getattr(torch.optim, kind.__name__)
    return bags.contender(make(bags.parameters(), fused=True, **settings))


def fbgemm(setup: Setup, experimental: bool = False) -> Contender:
    """`experimental` chooses the second of its forward kernels for a GPU."""
    ops = _import_fbgemm()
    on_gpu = setup.device.type == "cuda"
    place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
    if on_gpu:
        place = (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
    if setup.dtype is torch.bfloat16:
        raise Unavailable("it has no bfloat16 tables")
    if any(table.dim % 4 for table in setup.tables):
        raise Unavailable("it needs widths that divide by 4")
    try:
        module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(table.rows, table.dim, *place) for table in setup.tables],
            pooling_mode=ops.PoolingMode[setup.pooling.upper()],
            weights_precision=ops.SparseType.from_dtype(setup.dtype),
            device=torch.empty(0, device=setup.device).device,
            use_experimental_tbe=experimental,
            **fbgemm_optimizer(setup.optimizer, on_gpu),
        )
    except (AssertionError, AttributeError, NotImplementedError) as error:  # as a CPU wheel does
        raise Unavailable(f"it refuses this case ({str(error).strip()[:200]})") from None
    return Contender(module.split_embedding_weights(), module, is_peer=True)


def fbgemm_optimizer(optimizer: Optimizer, on_gpu: bool) -> dict[str, Any]:
    """The keywords with which FBGEMM trains as `optimizer` does."""
    name, settings = _FBGEMM_OPTIMIZERS.get(type(optimizer)), _plain_settings(optimizer)
    if name is None or settings is None or (name == "ADAM" and not on_gpu):
        raise Unavailable(f"it has no {type(optimizer).__name__} like this one on this device")
    keywords = {"optimizer": _import_fbgemm().OptimType[name], "learning_rate": settings.pop("lr")}
    return keywords | settings


CONTENDERS: dict[str, Callable[[Setup], Contender]] = {
    "tbegen": fused,
    "fbgemm": fbgemm,
    "torch": stock_torch,
    "torch_dense": dense_torch,
    "unfused": unfused,
    "clipped": functools.partial(unfused, clips=True),
    "converted": converted,
    "sparse_optimizer": torch_with_sparse_optimizer,
    "bare_loop": bare_loop,
}


def fill_rows(
    rows: torch.Tensor, table: Table, seed: int, first_row: int = 0, first_column: int = 0
) -> None:
    """Gives a table, or a part of it, the values that it has in every contender.

    They repeat, because copying a block is far quicker than drawing them all.
    """
    block = torch.empty(min(table.rows, _PATTERN_ROWS), table.dim)
    block.uniform_(-0.01, 0.01, generator=torch.Generator().manual_seed(seed))
    block = block.roll(-first_row, 0).narrow(1, first_column, rows.shape[1]).to(rows)
    whole = len(rows) // len(block)
    rows[: whole * len(block)].view(whole, *block.shape).copy_(block)
    rows[whole * len(block) :] = block[: len(rows) % len(block)]


def states_of(setup: Setup) -> Mapping[str, State]:
    """Those that the optimizer's update uses."""
    return compiler.plan(Signature(setup.optimizer, dims=[setup.tables[0].dim])).states


def _import_fbgemm() -> Any:
    try:
        return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from None
    except Exception as error:  # a wheel for another torch fails in many ways
        raise Unavailable(f"fbgemm_gpu does not load ({str(error)[:200]})") from None


def _plain_settings(optimizer: Any) -> dict[str, Any] | None:
    """A built-in's `lr` and `eps`, which peers also take; None if anything else was changed."""
    if type(optimizer) not in (*_FBGEMM_OPTIMIZERS, optim.AdamW):
        return None
    settings = {key: getattr(optimizer, key) for key in ("lr", "eps") if hasattr(optimizer, key)}
    return settings if optimizer == type(optimizer)(**settings) else None


class _Bags(torch.nn.ModuleList):
    """A stock module for each table."""

    def __init__(self, setup: Setup, sparse: bool = True) -> None:
        if setup.dtype is not torch.float32:
            raise Unavailable("nn.EmbeddingBag is compared in float32 only")
        self._pools = setup.pooling != "none"
        make: Callable[..., torch.nn.Module] = torch.nn.Embedding.from_pretrained
        if self._pools:
            make = functools.partial(
                torch.nn.EmbeddingBag.from_pretrained, mode=setup.pooling, include_last_offset=True
            )
        weights = [torch.empty(t.rows, t.dim, device=setup.device) for t in setup.tables]
        super().__init__(make(weight, freeze=False, sparse=sparse) for weight in weights)

    def forward(self, *batches: Ids) -> torch.Tensor:
        pairs = zip(self, batches, strict=True)
        outputs = [table(*ids) if self._pools else table(ids.indices) for table, ids in pairs]
        output: torch.Tensor = (
            outputs[0] if len(self) == 1 else torch.cat(outputs, int(self._pools))
        )
        return output

    def contender(self, optimizer: torch.optim.Optimizer, substitute: str = "") -> Contender:
        weights = [weight.detach() for weight in self.parameters()]
        is_peer = not isinstance(optimizer, SparseOptimizer)
        split = functools.partial(Ids.by_table, tables=len(self))
        return Contender(weights, self, split, optimizer, substitute, is_peer)
