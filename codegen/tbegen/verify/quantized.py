"""Look rows up in each format of a signature, and compare with the reference's reading of them."""

from collections.abc import Iterator

import attrs
import torch

from tbegen.engine import Encoding, Storage
from tbegen.nn import QuantizedEmbedding
from tbegen.reference import ReferenceEngine
from tbegen.spec import Signature, Table
from tbegen.spec.row_format import RowFormat, row_format
from tbegen.verify import cases
from tbegen.verify.report import Finding
from tbegen.verify.trial import Trial

_ROWS = 48


class QuantizedTrial(Trial):
    """Each format and width gets a plain table, and a pruned one with padded rows."""

    def __init__(
        self, signature: Signature, case: cases.Case, target: str, device: torch.device
    ) -> None:
        super().__init__(signature, case, target, device)
        self._tables, formats, rows, remappings = [], [], [], []
        for name, dim in signature.formats:
            self._tables += [Table(_ROWS, dim), Table(2 * _ROWS, dim, padding_idx=3)]
            formats += [name, name]
            rows += [random_rows(row_format(name), dim, padding) for padding in (0, 16)]
            remappings += [None, torch.randint(-_ROWS // 2, _ROWS, (2 * _ROWS,)).clamp(min=-1)]
        self._features = [0, *reversed(range(len(self._tables)))]
        self._module = QuantizedEmbedding(
            self._tables, formats, rows, index_remapping=remappings, **self._module_keywords()
        )
        floats = attrs.evolve(signature, formats=(), output_dtype=torch.float32)
        step, seed, skipped = torch.zeros(3, dtype=torch.int64)
        storage = Storage(self._tables, self._features, rows, [], step, seed, skipped)
        stored = [torch.empty(0) if ids is None else ids for ids in remappings]
        reader = ReferenceEngine(floats, attrs.evolve(storage, encoding=Encoding(formats, stored)))
        weights = [reader.weight_rows(i, torch.arange(t.rows)) for i, t in enumerate(self._tables)]
        self._reference = ReferenceEngine(floats, attrs.evolve(storage, weights=weights))

    def steps(self) -> Iterator[list[Finding]]:
        for _ in range(2):
            self._step += 1
            batch = self._random_batch()
            output, leaf = self._look_up(batch)
            grad = cases.random_gradient(self._case, output.shape, output.dtype)
            if leaf is not None:
                output.backward(grad.to(self._device))
            yield list(
                self._check_lookup(self._reference, batch, grad, output.detach().cpu(), leaf)
            )


def random_rows(row_format: RowFormat, dim: int, padding: int) -> torch.Tensor:
    """Any codes, beside floats that are finite and of many sizes."""
    data = torch.randint(256, (_ROWS, row_format.row_bytes(dim) + padding), dtype=torch.uint8)
    count = dim if row_format.kind == "float" else row_format.header_bytes // 2
    if count:
        floats = torch.randn(_ROWS, count) * 2.0 ** torch.randint(-20, -2, (_ROWS, 1))
        floats = floats.to(row_format.dtype or torch.float16).view(torch.uint8)
        data[:, : floats.shape[1]] = floats
    return data
