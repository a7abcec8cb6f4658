"""What tbegen's modules have in common."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import torch

from tbegen.runtime import TableGroup
from tbegen.spec import Signature
from tbegen.spec.table import TableIndex

_Self = TypeVar("_Self", bound="TableModule")
Transform = Callable[[torch.Tensor], torch.Tensor]


class TableModule(torch.nn.Module):
    """A module over a `TableGroup`."""

    _group: TableGroup
    _index_of: TableIndex

    @property
    def signature(self) -> Signature:
        return self._group.signature

    def flush(self) -> None:
        """Wait for pending work, and raise its errors."""
        self._group.wait()

    def freeze(self, table: str | int) -> None:
        """Stop training a table, given by name or index. It is still looked up."""
        self._set_frozen(self._index_of(table), True)

    def unfreeze(self, table: str | int) -> None:
        self._set_frozen(self._index_of(table), False)

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        for index in range(len(self._group.storage.tables)):
            self._set_frozen(index, not requires_grad)
        return self

    def extra_repr(self) -> str:
        tables, signature = self._group.storage.tables, self.signature
        shapes = [f"{table.name!r}: {self._shape_text(i)}" for i, table in enumerate(tables[:8])]
        shapes += [f"and {len(tables) - 8} more"] if len(tables) > 8 else []
        return (
            f"{', '.join(shapes)}, optimizer={signature.optimizer}, pooling={signature.pooling!r}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "optimizer" and "optimizer" in vars(self):
            raise AttributeError(
                "the optimizer is compiled into the module; change its param_groups[0], or build "
                "a new module and copy weights() across"
            )
        super().__setattr__(name, value)

    def _shape_text(self, index: int) -> str:
        table = self._group.storage.tables[index]
        return f"{table.rows} x {table.dim}"

    def _set_frozen(self, index: int, frozen: bool) -> None:
        raise NotImplementedError

    def _transformed(self, fn: Transform) -> tuple[Signature, torch.device]:
        """The dtypes and the device that `nn.Module._apply`'s `fn` asks for."""
        signature = self.signature
        dtypes: Sequence[torch.dtype] = (signature.dtype, signature.output_dtype)
        table, output = (fn(torch.empty(0, dtype=t, device=self._group.device)) for t in dtypes)
        return attrs.evolve(signature, dtype=table.dtype, output_dtype=output.dtype), table.device
