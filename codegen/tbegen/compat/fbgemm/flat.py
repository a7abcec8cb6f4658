"""The fused class's tensors: kept under FBGEMM's names, moved as its are, and lent to a lookup."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor

from tbegen.compat.fbgemm import bounds, layout, placement
from tbegen.compat.fbgemm.base import SplitTables
from tbegen.compat.fbgemm.enums import BoundsCheckMode, EmbeddingLocation, OptimType
from tbegen.compat.fbgemm.guard import Guard
from tbegen.compat.fbgemm.layout import PLACES, Layout
from tbegen.engine import Storage
from tbegen.errors import SpecError
from tbegen.nn import TableBatchedEmbedding
from tbegen.runtime import memory
from tbegen.spec import Optimizer, PerElement
from tbegen.spec.optimizer import declaration
from tbegen.spec.state import State

_Self = TypeVar("_Self", bound="FlatTables")

_COUNTERS = ("prev_iter", "row_counter")
_SHADOW = "sparse_ema"


class DoesNotHavePrefix(Exception):
    """`get_states` was asked for a state that the optimizer does not keep."""


class _Borrower(TableBatchedEmbedding):
    """Made on the meta device, and then given views of the flat tensors to work on."""

    def borrow(self, device: torch.device, follow: Callable[[], None], **tensors: Any) -> None:
        self._attach(self._plan(self.signature, device), attrs.evolve(self._settled(), **tensors))
        assert self._fused is not None
        weak = weakref.WeakMethod(follow)  # or the tables would wait for the GC
        self._fused.before_traced_lookup = lambda: (weak() or (lambda: None))()

    def repoint(self, **tensors: Any) -> None:
        """Unlike `borrow`, this keeps the lookup that a running graph refers to."""
        old = self._settled()
        for own, new in zip(_lent(old), _lent(attrs.evolve(old, **tensors)), strict=True):
            own.data = new


def _lent(storage: Storage) -> list[Tensor]:
    states = (tensor for table in storage.states for tensor in table.values())
    return [*storage.weights, *states, storage.step, storage.seed]


@attrs.frozen
class _Store:
    """One flat tensor."""

    key: str
    """The name in the optimizer, or "weight"."""
    state: State
    initial_value: float = 0.0


class FlatTables(SplitTables):
    """None of these tensors is a buffer, for the reasons that TableBatchedEmbedding's are not."""

    optimizer: OptimType | Optimizer
    use_cpu: bool
    stochastic_rounding: bool
    bounds_check_mode_int: int
    hash_size_cumsum: Tensor
    rows_per_table: Tensor
    bounds_check_warning: Tensor
    max_counter: Tensor
    iter: Tensor
    seed: Tensor
    _addresses: Mapping[str, int] = {}
    """Where the lookup takes each tensor to be."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._addresses:
            _require_like(name, value, *self._format_of(name), self.current_device)
        super().__setattr__(name, value)
        if name in self._addresses and value.data_ptr() != self._addresses[name]:
            self._bind()

    def split_embedding_weights(self) -> list[Tensor]:
        return self._views("weights")

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a live view of each state. Empty if the optimizer keeps none."""
        self._require_optimizer("split_optimizer_states")
        states = [self._views(name) for name in self._stores if name != "weights"]
        return [list(views) for views in zip(*states, strict=True)]

    def get_states(self, prefix: str) -> tuple[Tensor, ...]:
        """The device, host and UVM tensors under `prefix`, then the placements and offsets."""
        if prefix not in self._stores:
            raise DoesNotHavePrefix(f"there is no {prefix!r}; use one of {list(self._stores)}")
        placements = getattr(self, f"{prefix}_physical_placements")
        return (
            *(getattr(self, f"{prefix}_{place}") for place in PLACES),
            torch.tensor(placements, dtype=torch.int32),
            torch.tensor(self._layouts[prefix].offsets, dtype=torch.int64),
        )

    def get_all_states(self) -> list[tuple[Tensor, ...]]:
        return [self.get_states(name) for name in self._stores]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._require_optimizer("get_optimizer_buffer")
        if state not in self._published:
            raise ValueError(f"there is no buffer {state!r}; use one of {self._published}")
        tensor: Tensor = getattr(self, state)
        return tensor

    def _row_optimizer(self) -> Optimizer | None:
        raise NotImplementedError

    def _require_optimizer(self, method: str) -> None:
        if self.optimizer == OptimType.NONE:
            raise NotImplementedError(f"{method} needs an optimizer, and this module's is NONE")

    def _flat(self, name: str) -> Tensor:
        tensor: Tensor = getattr(self, f"{name}_{self._place}")
        return tensor

    def _views(self, name: str) -> list[Tensor]:
        return self._layouts[name].views(self._flat(name))

    def _create(
        self, device: torch.device, shadow: torch.dtype | None, given: Mapping[str, Tensor]
    ) -> None:
        """`shadow` is the dtype of the ensemble's second set of tables."""
        optimizer = self._row_optimizer()
        self._place = "host" if self.use_cpu and optimizer is not None else "dev"
        self._stores = {"weights": _Store("weight", PerElement(dtype=self._dtype))}
        # FBGEMM's constructor leaves torch's generator where it was.
        with torch.random.fork_rng(devices=[]):
            self._first_seed = memory.draw_seed()
        self._core = self._new_core()
        for key in self._core[0].optimizer_states()[0] if optimizer is not None else ():
            state = declaration(type(optimizer)).states[key]
            moments = sum(name.startswith("momentum") for name in self._stores)
            name = key if key in _COUNTERS else f"momentum{moments + 1}"
            self._stores[name] = _Store(key, state, state.initial_value(optimizer))
        if shadow is not None:
            self._stores["momentum2"] = _Store(_SHADOW, PerElement(dtype=shadow))
        if unknown := [name for name in given if name not in self._stores]:
            raise SpecError(
                f"preallocated_host_buffers names {unknown}; use some of {list(self._stores)}"
            )
        self.placeholder_autograd_tensor = torch.nn.Parameter(torch.zeros(0, device=device))
        self._allocate(device, given)
        self._bind()

    def _new_core(self) -> tuple[_Borrower, ...]:
        """In a tuple, which keeps it out of the submodules. Empty for OptimType.NONE."""
        if (optimizer := self._row_optimizer()) is None:
            return ()
        with torch.random.fork_rng(devices=[]):
            core = _Borrower(
                self._tables,
                optimizer,
                pooling=self.pooling_mode.name.lower(),
                feature_table_map=self.feature_table_map,
                dtype=self._dtype,
                output_dtype=self._output_dtype,
                stochastic_rounding=self.stochastic_rounding,
                on_bad_index="skip",
                device="meta",
                backend=self._backend,
            )
        return (core,)

    def _allocate(self, device: torch.device, given: Mapping[str, Tensor]) -> None:
        """Make every tensor anew, with its initial value."""
        self._addresses = {}
        self.current_device = device = torch.empty(0, device=device).device
        tensors = layout.descriptions(self._tables, self.feature_table_map)
        aligned = placement.runs_cuda_kernels(self._backend, device)
        location = EmbeddingLocation.HOST if self._place == "host" else EmbeddingLocation.DEVICE
        self._layouts: dict[str, Layout] = {}
        for name, store in self._stores.items():
            shapes = [store.state.shape(table.rows, table.dim) for table in self._tables]
            self._layouts[name] = laid = Layout.of(shapes, store.state.dtype, aligned)
            offsets = [laid.offsets[table] for table in self.feature_table_map]
            tensors[f"{name}_offsets"] = torch.tensor(offsets, device=device)
            tensors[f"{name}_placements"] = torch.full(
                [len(offsets)], location, dtype=torch.int32, device=device
            )
            for place in PLACES:
                tensors[f"{name}_{place}"] = torch.empty(0, dtype=laid.dtype, device=device)
            if name in given:
                argument = f"preallocated_host_buffers[{name!r}]"
                _require_like(argument, given[name].detach(), laid.size, laid.dtype, device)
            tensors[f"{name}_{self._place}"] = (
                given[name].detach()
                if name in given
                else memory.allocate([laid.size], laid.dtype, device).fill_(store.initial_value)
            )
            setattr(self, f"{name}_physical_offsets", list(laid.offsets))
            setattr(self, f"{name}_physical_placements", [location] * len(shapes))
        with torch.device(device):
            tensors["bounds_check_warning"] = bounds.new_warning(device)
            tensors["table_wise_cache_miss"] = torch.zeros(0, dtype=torch.int64)
            tensors["lxu_cache_weights"] = torch.zeros(0, 0, dtype=self._dtype)
            tensors["max_counter"] = torch.ones(1, dtype=torch.float32)
            tensors["iter"] = torch.tensor([0])
            tensors["seed"] = torch.tensor([self._first_seed])
        if self.optimizer == OptimType.NONE:
            self.weights_dev = torch.nn.Parameter(tensors.pop("weights_dev").view(-1, self.max_D))
        for name, tensor in tensors.items():
            setattr(self, name, tensor if name == "feature_dims" else tensor.to(device))
        self._published = list(tensors)

    def _bind(self) -> None:
        """Point the lookup at the present tensors."""
        device = self.current_device
        with torch.inference_mode(False):
            skipped = memory.new_counter(0, device)
        mode = BoundsCheckMode(self.bounds_check_mode_int)
        at_once = device.type == "cpu" and not placement.runs_cuda_kernels(self._backend, device)
        self._guard = Guard(
            mode,
            self.pooling_mode,
            self.rows_per_table,
            self.bounds_check_warning,
            skipped,
            at_once,
        )
        self._unfused = self._gradient_lookup(skipped)
        for core in self._core:
            core.borrow(device, self._follow_replacements, skipped=skipped, **self._loan(core))
            names = [*(f"{name}_{self._place}" for name in self._stores), "iter", "seed"]
            self._addresses = self._addresses_of(names)

    def _loan(self, core: _Borrower) -> dict[str, Any]:
        views = {store.key: self._views(name) for name, store in self._stores.items()}
        keys = core.optimizer_states()[0]
        return {
            "weights": views["weight"],
            "states": [{key: views[key][t] for key in keys} for t in range(len(self._tables))],
            "step": self.iter.view(()),
            "seed": self.seed.view(()),
        }

    def _addresses_of(self, names: Iterable[str]) -> dict[str, int]:
        return {name: getattr(self, name).data_ptr() for name in names}

    def _format_of(self, attribute: str) -> tuple[int, torch.dtype]:
        laid = self._layouts.get(attribute.removesuffix(f"_{self._place}"))
        return (laid.size, laid.dtype) if laid else (1, torch.int64)

    def _follow_replacements(self) -> None:
        """`tensor.data = ...` and `set_` change a tensor's memory without telling its owner."""
        if (addresses := self._addresses_of(self._addresses)) != self._addresses:
            for name in addresses:
                _require_like(
                    name, getattr(self, name), *self._format_of(name), self.current_device
                )
            for core in self._core:
                core.repoint(**self._loan(core))
            self._addresses = addresses

    def _move(self, device: torch.device) -> None:
        was_meta, parameter = (
            self.current_device.type == "meta",
            self._parameters.get("weights_dev"),
        )
        old = self._contents()
        self._allocate(device, {})
        if parameter is not None:  # which torch moves itself
            self.weights_dev = parameter
        if not was_meta:
            for new, tensor in zip(self._contents(), old, strict=True):
                new.copy_(tensor)
        self._bind()

    def _contents(self) -> list[Tensor]:
        names = self._stores if self._core else ()
        views = [view for name in names for view in self._views(name)]
        return [*views, self.iter, self.seed, self.max_counter]

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """Behind `.to()` and its kin. A cast leaves the tables as `weights_precision` made them."""
        self.flush()
        super()._apply(  # type: ignore[no-untyped-call]
            lambda tensor: memory.converted(tensor, fn, tensor.dtype), recurse
        )
        probe = fn(torch.empty(0, dtype=torch.int64, device=self.current_device))
        if probe.device != self.current_device:
            self._move(probe.device)
        elif probe.is_cpu and probe.is_shared():
            for tensor in self._contents():
                tensor.share_memory_()
            self._bind()
        return self

    def flush(self) -> None:
        """Wait for pending work, and raise its errors."""
        for core in self._core:
            core.flush()

    def __getstate__(self) -> dict[str, Any]:
        """Without the views, of which pickle would make tensors of their own."""
        self.flush()
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_core": (), "_guard": None, "_unfused": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in self._stores:
            memory.advise_huge_pages(self._flat(name))
        self._core = self._new_core()
        self._bind()


def _require_like(
    name: str, given: object, size: int, dtype: torch.dtype, device: torch.device
) -> None:
    found: object = f"a {type(given).__name__}"
    if isinstance(given, Tensor) and not isinstance(given, torch.nn.Parameter):
        found = (list(given.shape), given.dtype, given.device)
        if found == ([size], dtype, device) and given.is_contiguous():
            return
    raise SpecError(f"{name} is {found}; use a plain contiguous tensor of {[size], dtype, device}")
