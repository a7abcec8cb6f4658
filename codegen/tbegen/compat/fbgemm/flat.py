"""The fused class's tensors, laid out and named as FBGEMM's are."""

from collections.abc import Mapping, Sequence

import attrs
import torch
from torch import Tensor

from tbegen.compat.fbgemm import bounds, layout, placement
from tbegen.compat.fbgemm.enums import EmbeddingLocation
from tbegen.compat.fbgemm.layout import PLACES, Layout
from tbegen.compiler import Plan
from tbegen.engine import Storage
from tbegen.errors import SpecError
from tbegen.runtime import TableGroup, memory
from tbegen.spec import PerElement, Table
from tbegen.spec.state import State

_COUNTERS = ("prev_iter", "row_counter")
_SHADOW = "sparse_ema"


@attrs.frozen
class Store:
    """What one flat tensor holds."""

    key: str
    """The name in the optimizer, or "weight"."""
    state: State
    initial_value: float = 0.0


def stores_of(plan: Plan, shadow: torch.dtype | None) -> dict[str, Store]:
    """By FBGEMM's names. `shadow` is the dtype of the ensemble's second set of tables."""
    stores = {"weights": Store("weight", PerElement(dtype=plan.signature.dtype))}
    for key, state in plan.states.items():
        moments = sum(name.startswith("momentum") for name in stores)
        name = key if key in _COUNTERS else f"momentum{moments + 1}"
        stores[name] = Store(key, state, state.initial_value(plan.signature.optimizer))
    if shadow is not None:
        stores["momentum2"] = Store(_SHADOW, PerElement(dtype=shadow))
    return stores


class FlatTensors:
    """`named` has them all. None is a buffer, for the reasons that nn/holders.py gives.

    Unless `is_fused`, the module takes the weights out of `named`, as its parameter.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        features: Sequence[int],
        stores: Mapping[str, Store],
        backend: str,
        *,
        is_fused: bool,
        use_cpu: bool,
    ) -> None:
        self.tables, self.features, self.stores = tables, features, stores
        self.is_fused, self._backend = is_fused, backend
        self.place = "host" if use_cpu and is_fused else "dev"
        with torch.random.fork_rng(devices=[]):  # FBGEMM leaves torch's generator where it was
            self._first_seed = memory.draw_seed()
        self.named: dict[str, Tensor] = {}
        self.physical: dict[str, list[int]] = {}
        """Each table's offset and placement in each store, under FBGEMM's names too."""
        self.layouts: dict[str, Layout] = {}
        self._addresses: dict[str, int] = {}  # of those that a group is bound to

    def allocate(self, device: torch.device, given: Mapping[str, Tensor]) -> None:
        """Make every tensor anew, with its initial value, or take it from `given`."""
        if unknown := [name for name in given if name not in self.stores]:
            raise SpecError(
                f"preallocated_host_buffers names {unknown}; use some of {list(self.stores)}"
            )
        named, layouts = layout.descriptions(self.tables, self.features), {}
        aligned = placement.runs_cuda_kernels(self._backend, device)
        location = EmbeddingLocation.HOST if self.place == "host" else EmbeddingLocation.DEVICE
        with torch.device(device):
            for name, store in self.stores.items():
                shapes = [store.state.shape(table.rows, table.dim) for table in self.tables]
                layouts[name] = laid = Layout.of(shapes, store.state.dtype, aligned)
                offsets = [laid.offsets[table] for table in self.features]
                named[f"{name}_offsets"] = torch.tensor(offsets)
                named[f"{name}_placements"] = torch.full([len(offsets)], location).int()
                named |= {f"{name}_{place}": torch.empty(0, dtype=laid.dtype) for place in PLACES}
                if name in given:
                    flat, argument = given[name].detach(), f"preallocated_host_buffers[{name!r}]"
                    _require_like(argument, flat, laid.size, laid.dtype, device)
                else:
                    flat = memory.allocate([laid.size], laid.dtype, device)
                    flat.fill_(store.initial_value)
                named[f"{name}_{self.place}"] = flat
            named["bounds_check_warning"] = bounds.new_warning(device)
            named["table_wise_cache_miss"] = torch.zeros(0, dtype=torch.int64)
            named["lxu_cache_weights"] = torch.zeros(0, 0, dtype=layouts["weights"].dtype)
            named["max_counter"] = torch.ones(1, dtype=torch.float32)
            named["iter"] = torch.tensor([0])
            named["seed"] = torch.tensor([self._first_seed])
        self.named = {k: v if k == "feature_dims" else v.to(device) for k, v in named.items()}
        self.device, self.layouts = device, layouts
        for name, laid in layouts.items():
            self.physical[f"{name}_physical_offsets"] = list(laid.offsets)
            self.physical[f"{name}_physical_placements"] = [location] * len(self.tables)

    def move(self, device: torch.device) -> None:
        old = [] if self.device.type == "meta" else self.contents()
        self.allocate(device, {})
        if not self.is_fused:
            del self.named["weights_dev"]  # torch moves the parameter itself
        for new, tensor in zip(self.contents(), old, strict=False):
            new.copy_(tensor)

    def flat(self, store: str) -> Tensor:
        return self.named[f"{store}_{self.place}"]

    def views(self, store: str) -> list[Tensor]:
        return self.layouts[store].views(self.flat(store))

    def contents(self) -> list[Tensor]:
        """All that training changes."""
        views = [view for store in self.stores if self.is_fused for view in self.views(store)]
        return [*views, self.named["iter"], self.named["seed"], self.named["max_counter"]]

    def storage(self, plan: Plan, skipped: Tensor) -> Storage:
        """Views of the present tensors, for a group that `follow` then keeps on them."""
        views = {store.key: self.views(name) for name, store in self.stores.items()}
        states = [{key: views[key][t] for key in plan.states} for t in range(len(self.tables))]
        step, seed = self.named["iter"].view(()), self.named["seed"].view(())
        names = [*(f"{store}_{self.place}" for store in self.stores), "iter", "seed"]
        self._addresses = {name: self.named[name].data_ptr() for name in names}
        return Storage(self.tables, self.features, views["weight"], states, step, seed, skipped)

    def replace(self, name: str, tensor: Tensor) -> None:
        if name in self._addresses:
            self._require_fit(name, tensor)
        self.named[name] = tensor

    def follow(self, group: TableGroup) -> None:
        """`tensor.data = ...` and `set_` change a tensor's memory without telling its owner."""
        addresses = {name: self.named[name].data_ptr() for name in self._addresses}
        if addresses != self._addresses:
            for name in addresses:
                self._require_fit(name, self.named[name])
            group.wait()  # whose error must not leave the group behind
            group.rebind(self.storage(group.plan, group.storage.skipped))

    def _require_fit(self, name: str, tensor: Tensor) -> None:
        laid = self.layouts.get(name.removesuffix(f"_{self.place}"))
        size, dtype = (laid.size, laid.dtype) if laid else (1, torch.int64)
        _require_like(name, tensor, size, dtype, self.device)


def _require_like(
    name: str, given: object, size: int, dtype: torch.dtype, device: torch.device
) -> None:
    found: object = f"a {type(given).__name__}"
    if isinstance(given, Tensor) and not isinstance(given, torch.nn.Parameter):
        found = (list(given.shape), given.dtype, given.device)
        if found == ([size], dtype, device) and given.is_contiguous():
            return
    raise SpecError(f"{name} is {found}; use a plain contiguous tensor of {[size], dtype, device}")
