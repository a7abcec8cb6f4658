"""Groups of options that several benchmarks share."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import torch

from tbegen.benchmark.options import option
from tbegen.errors import SpecError
from tbegen.optim import RowwiseAdagrad
from tbegen.spec import Optimizer
from tbegen.spec.loading import read_optimizers
from tbegen.spec.yaml_file import Node

Device = Literal["cpu", "cuda"]
Dtype = Literal["float32", "float16", "bfloat16"]


@attrs.frozen
class OptimizerChoice:
    """An optimizer, written as in a spec, and the name by which it is found again."""

    name: str
    optimizer: Optimizer

    @classmethod
    def from_node(cls, node: Node) -> "OptimizerChoice":
        folder = node.path.absolute().parent
        optimizer, *others = read_optimizers(node)
        if optimizer is None or others:
            raise node.mismatch("one optimizer, such as rowwise_adagrad or my_optimizers.py:Lion")
        name = (node.mapping()["class"] if node.kind == "mapping" else node).text()
        return cls(str(folder / name) if ".py:" in name and name[0] != "~" else name, optimizer)

    def to_plain(self) -> str | dict[str, Any]:
        kind: Any = type(self.optimizer)
        changed = {
            field.alias: value.name if isinstance(value, enum.Enum) else value
            for field in (attrs.fields(kind) if attrs.has(kind) else ())
            if field.init and (value := getattr(self.optimizer, field.name)) != field.default
        }
        return {"class": self.name, **changed} if changed else self.name


DEFAULT_OPTIMIZER = OptimizerChoice("rowwise_adagrad", RowwiseAdagrad())


@attrs.frozen
class KernelOptions:
    optimizer: OptimizerChoice = option(DEFAULT_OPTIMIZER, "a built-in, or file.py:Class")
    pooling: Literal["sum", "mean", "none"] = option("sum", "how a bag's rows are combined")
    dtype: tuple[Dtype, ...] = option(("float32",), "of the tables; each contender runs in each")
    backend: Literal["auto", "cuda-emulator", "reference"] = option("auto", "what runs tbegen")


@attrs.frozen
class MachineOptions:
    device: Device = option("cpu", "where the tables are")
    threads: int | None = option(None, "torch's threads, if not its default", low=1, high=4096)

    @contextlib.contextmanager
    def applied(self) -> Iterator[torch.device]:
        require_device(self.device)
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads or before)
        try:
            yield torch.device(self.device)
        finally:
            torch.set_num_threads(before)


@attrs.frozen
class TimingOptions:
    batches: int = option(24, "how many different batches are timed", low=1, high=100_000)
    warmup: int = option(3, "further batches that run first", low=1, high=100_000)
    batches_per_turn: int = option(1, "how many a contender runs before the next does", low=1)
    seed: int = option(0, "for the ids and gradients", low=0)


def require_device(device: Device) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise SpecError(f"device is cuda, but torch {torch.__version__} sees no GPU; use cpu")
