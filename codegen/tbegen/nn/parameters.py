"""Tables as `nn.Parameter`s, for `optimizer=None`."""

from collections.abc import Sequence
from typing import Any

import torch

from tbegen.spec import Table


class _TableParameter(torch.nn.Embedding):
    """DistributedDataParallel expects sparse gradients only from an `nn.Embedding`."""

    # The parent saves and loads all its tables together.
    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None: ...
    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None: ...


class TableParameters(torch.nn.Module):
    """Names each parameter as the checkpoint does, where torch allows the table's name."""

    def __init__(self, tables: Sequence[Table], weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        for index, (table, weight) in enumerate(zip(tables, weights, strict=True)):
            name = str(table.name)
            usable = name and "." not in name and "#" not in name and not hasattr(self, name)
            holder = _TableParameter.from_pretrained(weight, freeze=False, sparse=True)  # type: ignore[no-untyped-call]
            self.add_module(name if usable else f"#{index}", holder)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None: ...


def holder_of(parameters: TableParameters, index: int, table: Table) -> Any:
    return getattr(parameters, f"#{index}", None) or getattr(parameters, str(table.name))


def holders(parameters: TableParameters) -> list[Any]:
    return list(parameters.children())
