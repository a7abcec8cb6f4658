"""`python -m ...tracing_check KIND SPEC` compares compiled, or exported, lookups with eager ones.

Both run the same kernels, so they must agree to the bit.
"""

import copy
import io
import sys
from collections.abc import Callable

import torch

from tbegen.nn import TableBatchedEmbedding
from tbegen.spec import Signature, Table
from tbegen.spec.loading import load_signatures

_ROWS, _BAG = 50, 3
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check_compile(module: TableBatchedEmbedding) -> None:
    twin, compiled = copy.deepcopy(module), torch.compile(module, fullgraph=True)
    for size in (4, 9):  # the second makes the shapes dynamic
        batch = _batch(module, size)
        outputs = compiled(*batch), twin(*batch)
        _require_equal(*outputs)
        grad = torch.randn_like(outputs[0])
        for output in outputs:
            output.backward(grad)
    _require_equal(module.state_dict(), twin.state_dict())


def check_export(module: TableBatchedEmbedding) -> None:
    example, batch = _batch(module, 4), _batch(module, 9)
    any_size = [{0: torch.export.Dim.AUTO}] * 2
    for each in (module, module.quantize("int8")):
        expected = each(*batch)
        for strict in (False, True):
            file = io.BytesIO()
            program = torch.export.export(each, example, dynamic_shapes=any_size, strict=strict)
            torch.export.save(program, file)
            _require_equal(torch.export.load(file).module()(*batch), expected)
        on_meta = each.to("meta")(*(tensor.to("meta") for tensor in batch))
        _require_equal(on_meta, expected.to("meta"))


CHECKS: dict[str, Callable[[TableBatchedEmbedding], None]] = {
    "compile": check_compile,
    "export": check_export,
}


def _module(signature: Signature) -> TableBatchedEmbedding:
    return TableBatchedEmbedding(
        [Table(_ROWS, dim) for dim in signature.dims],
        signature.optimizer,
        enable_async_update=signature.enable_async_update,
        device=_DEVICE,
    )


def _batch(module: TableBatchedEmbedding, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids = len(module.signature.dims) * size * _BAG
    indices = torch.randint(_ROWS, (ids,), device=_DEVICE)
    return indices, torch.arange(0, ids + 1, _BAG, device=_DEVICE)


def _require_equal(traced: object, eager: object) -> None:
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)


if __name__ == "__main__":
    kind, spec = sys.argv[1:]
    torch.manual_seed(0)
    for signature in load_signatures(spec):
        CHECKS[kind](_module(signature))
