"""Records the ATen ops that run on small real tensors as IR.

torch does the broadcasting, type promotion and argument checks; this only watches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tbegen.compiler import lowering
from tbegen.compiler.ir import MAX_OPERATIONS, Graph, Node, Scope
from tbegen.compiler.refusals import PYTHON_NUMBER, Refusal, unsupported

# Stands for a tensor that torch reads as a number, as in `alpha=-self.lr`.
_FIRST_TOKEN = 0.7310585786300049
_READS_VALUES = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_")


class Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph, rows: int, dim: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self.rows = rows
        self.dim = dim
        # By storage, so that a write through one alias shows in all. Holding the tensor keeps
        # its address from being reused.
        self._values: dict[int, tuple[Node, torch.Tensor]] = {}
        self._tokens: dict[float, Node] = {}
        self._operations = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports dynamo, which takes seconds

    def bind(self, tensor: torch.Tensor, node: Node) -> torch.Tensor:
        self._values[tensor.untyped_storage().data_ptr()] = (node, tensor)
        return tensor

    def node_of(self, tensor: torch.Tensor) -> Node:
        if known := self._values.get(tensor.untyped_storage().data_ptr()):
            return known[0]
        if tensor.numel() != 1:
            raise Refusal(
                f"a tensor of shape {list(tensor.shape)} comes from outside the row; keep such "
                "values in PerElement or PerRow state, or use single numbers"
            )
        with torch.utils._python_dispatch._disable_current_modes():
            return self.graph.constant(tensor.item())

    def require_tokens_used(self) -> None:
        """A token that reached no op has leaked into Python, where its value would be baked in."""
        if self._tokens:
            raise Refusal(PYTHON_NUMBER)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if name == "_local_scalar_dense":
            return self._token_for(args[0])
        if name not in lowering.ELEMENTWISE and name not in lowering.ROW_REDUCTIONS:
            raise unsupported(name)
        if func is torch.ops.aten.view.dtype or (name == "sum" and _truncates(args[0], kwargs)):
            raise unsupported(f"{name}(dtype)")
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise Refusal(f"it runs more than {MAX_OPERATIONS:,} operations; shorten it")
        operands = [self._operand(arg) for arg in args]
        keywords = {key: self._operand(arg) for key, arg in kwargs.items() if key != "out"}
        if name in lowering.ROW_REDUCTIONS:
            names = [argument.name for argument in func._schema.arguments]
            value = self._reduce(name, args[0], dict(zip(names, operands, strict=False)) | keywords)
        else:
            value = lowering.ELEMENTWISE[name](self.graph, *operands, **keywords)
        result = func(*args, **kwargs)
        self._check_shape(result)
        return self.bind(result, self._as_stored(value, name, result.dtype))

    def _token_for(self, tensor: torch.Tensor) -> float:
        if not tensor.is_floating_point():
            raise Refusal(PYTHON_NUMBER)
        token = _FIRST_TOKEN + len(self._tokens) * 2**-40
        self._tokens[token] = self.node_of(tensor)
        return token

    def _operand(self, arg: object) -> object:
        if isinstance(arg, torch.Tensor):
            return self.node_of(arg)
        return self._tokens.pop(arg, arg) if isinstance(arg, float) else arg

    def _reduce(self, name: str, tensor: torch.Tensor, arguments: dict[str, Any]) -> lowering.Value:
        if tensor.dim() != 2 or arguments.get("dim") not in ([-1], [1]):
            raise Refusal(
                "rows are updated one by one, so a reduction cannot cross them; "
                "pass dim=-1, keepdim=True"
            )
        if not arguments.get("keepdim"):
            raise Refusal("a reduction must keep the shape [n, 1]; pass keepdim=True")
        node = self.node_of(tensor)
        spans_row = tensor.shape[1] > 1 or node.scope is Scope.ELEMENT
        return lowering.lower_reduction(self.graph, name, node, spans_row, arguments)

    def _check_shape(self, result: torch.Tensor) -> None:
        shape = (1, 1, *result.shape)[-2:]
        if result.dim() > 2 or shape[0] not in (1, self.rows) or shape[1] not in (1, self.dim):
            raise Refusal("every value must have the shape [n, dim], [n, 1] or []; do not reshape")

    def _as_stored(self, value: lowering.Value, op: str, dtype: torch.dtype) -> Node:
        node = value if isinstance(value, Node) else self.graph.constant(value)
        if dtype in (torch.float32, torch.float64):
            return node
        if dtype is torch.bool:
            return lowering.truth(self.graph, node)
        if dtype in (torch.int32, torch.int64) and not op.startswith("bitwise"):
            return node if op == "sum" else lowering.truncate(self.graph, node)
        raise Refusal(
            f"`{op}` gives {dtype}, but updates are computed in float32; use floats and bools, "
            "and declare 16-bit storage on the state, as in PerElement(dtype=torch.bfloat16)"
        )


def _truncates(tensor: torch.Tensor, keywords: dict[str, Any]) -> bool:
    return (
        tensor.is_floating_point() and not (keywords.get("dtype") or tensor.dtype).is_floating_point
    )


class NumberGuard(TorchFunctionMode):
    """Refuses each call that takes a tensor's value out to Python."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _READS_VALUES:
            raise Refusal(PYTHON_NUMBER)
        result = func(*args, **(kwargs or {}))
        self._recorder.require_tokens_used()
        return result
