"""Train a module through one case, comparing every step with the reference.

The reference restarts from the module's own tensors at each step, so errors never compound.
"""

import math
from collections.abc import Iterator, Sequence

import attrs
import torch

from tbegen.nn import TableBatchedEmbedding
from tbegen.reference import ReferenceEngine
from tbegen.reference.batch import lay_out
from tbegen.reference.rows import updated_rows
from tbegen.spec import Optimizer, Signature
from tbegen.spec.engine import Batch, Storage
from tbegen.spec.optimizer import declaration, hyperparameters
from tbegen.verify import cases
from tbegen.verify.report import Finding
from tbegen.verify.tolerance import (
    ROUNDOFF,
    SMALLEST_NORMAL,
    Rows,
    distance,
    error_ratio,
    stored_tolerances,
    update_margins,
)

_Lookups = Sequence[tuple[Batch, torch.Tensor]]


class Trial:
    def __init__(
        self, signature: Signature, case: cases.Case, target: str, device: torch.device
    ) -> None:
        optimizer = signature.optimizer
        if optimizer is not None and case.other_hyperparameters:
            optimizer = cases.with_other_hyperparameters(optimizer)
        self._signature = attrs.evolve(signature, optimizer=optimizer)
        self._case, self._target, self._device = case, target, device
        self._tables, self._features = cases.tables_for(signature.dims)
        self._step = case.steps_before
        self._module = TableBatchedEmbedding(
            self._tables,
            optimizer=optimizer,
            pooling=signature.pooling,
            feature_table_map=self._features,
            enable_async_update=signature.enable_async_update,
            dtype=signature.dtype,
            output_dtype=signature.output_dtype,
            stochastic_rounding=signature.stochastic_rounding,
            on_bad_index=signature.on_bad_index,
            device=device,
            backend="cuda-emulator" if target == "cuda-emulator" else "auto",
        )
        checkpoint = self._module.state_dict()
        self._seed = checkpoint["seed"].cpu()
        checkpoint["step"] = torch.tensor(case.steps_before)
        for table in self._tables:
            weights = cases.random_weights(case, table).to(signature.dtype)
            checkpoint[f"tables.{table.name}.weight"] = weights
        self._module.load_state_dict(checkpoint)
        if case.frozen_table is not None:
            self._module.freeze(case.frozen_table)
        # State that the kernel does without is kept here, in case the update does need it.
        self._unallocated = [
            {name: value for name, value in self._initial_state(index).items() if name not in state}
            for index, state in enumerate(self._module.optimizer_states())
        ]

    def steps(self) -> Iterator[list[Finding]]:
        """The findings of the initial state, then of each step."""
        yield list(self._check_initial_state())
        for _ in range(self._case.steps):
            self._step += 1
            yield list(self._check_step())

    def _initial_state(self, index: int) -> dict[str, torch.Tensor]:
        optimizer, table = self._signature.optimizer, self._tables[index]
        states = {} if optimizer is None else declaration(type(optimizer)).states
        return {
            name: torch.full(
                state.shape(table.rows, table.dim),
                state.initial_value(optimizer),
                dtype=state.dtype,
            )
            for name, state in states.items()
        }

    def _check_initial_state(self) -> Iterator[Finding]:
        for index, state in enumerate(self._module.optimizer_states()):
            expected, width = self._initial_state(index), self._tables[index].dim
            for name, value in state.items():
                yield self._identical(f"initial {name}", width, value.cpu(), expected[name])

    def _snapshot(self) -> ReferenceEngine:
        """The reference on a copy of the module's tensors, with a float32 output."""
        states = [
            {name: value.to("cpu", copy=True) for name, value in state.items()} | unallocated
            for state, unallocated in zip(
                self._module.optimizer_states(), self._unallocated, strict=True
            )
        ]
        weights = [weight.detach().to("cpu", copy=True) for weight in self._module.weights()]
        step, skipped = torch.tensor(self._step), torch.tensor(0)
        storage = Storage(self._tables, self._features, weights, states, step, self._seed, skipped)
        return ReferenceEngine(attrs.evolve(self._signature, output_dtype=torch.float32), storage)

    def _check_step(self) -> Iterator[Finding]:
        before = self._snapshot()
        features = [self._tables[table] for table in self._features]
        bad_ids = self._signature.on_bad_index == "skip"
        batches = [
            cases.random_batch(self._case, features, self._step, bad_ids)
            for _ in range(self._case.lookups)
        ]
        outputs, sample_weights = zip(*map(self._look_up, batches), strict=True)
        grads = [cases.random_gradient(self._case, out.shape, out.dtype) for out in outputs]
        torch.autograd.backward(outputs, [grad.to(self._device) for grad in grads])
        after = self._snapshot()

        lookups = list(zip(batches, grads, strict=True))
        for (batch, grad), output, leaf in zip(lookups, outputs, sample_weights, strict=True):
            yield from self._check_lookup(before, batch, grad, output.detach().cpu(), leaf)
        if self._signature.optimizer is None:
            yield from self._check_sparse_gradients(before, after, lookups)
        else:
            yield from self._check_update(self._signature.optimizer, before, after, lookups)

    def _look_up(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        leaf, sizes = batch.per_sample_weights, None
        if leaf is not None:
            leaf = leaf.to(self._device, copy=True).requires_grad_()
        if batch.batch_sizes:
            sizes = torch.tensor(batch.batch_sizes).view(len(self._features), -1).tolist()
        indices, offsets = batch.indices.to(self._device), batch.offsets.to(self._device)
        return self._module(indices, offsets, leaf, batch_size_per_feature_per_rank=sizes), leaf

    def _check_lookup(
        self,
        reference: ReferenceEngine,
        batch: Batch,
        grad: torch.Tensor,
        output: torch.Tensor,
        sample_weights: torch.Tensor | None,
    ) -> Iterator[Finding]:
        """A float32 sum of n terms is within about n roundings of the sum of their sizes."""
        sizes = [weight.abs().nan_to_num(0, 0, 0) for weight in reference.storage.weights]
        sizer = attrs.evolve(reference, storage=attrs.evolve(reference.storage, weights=sizes))
        output_widths = torch.zeros(output.shape, dtype=torch.int64)
        id_widths = torch.zeros(batch.indices.shape, dtype=torch.int64)
        for feature in lay_out(batch, self._signature, reference.storage).features:
            width = self._tables[feature.table].dim
            output_widths.view(-1)[feature.cells] = id_widths[feature.positions] = width

        terms = 1 if self._signature.pooling == "none" else int(batch.offsets.diff().max())
        exact = {"output": reference.lookup(batch).double()}
        margin = (terms + 4) * ROUNDOFF * sizer.lookup(_absolute(batch)).double() + SMALLEST_NORMAL

        def store(rows: Rows) -> Rows:
            return {"output": rows["output"].to(self._signature.output_dtype)}

        if output.numel():
            tolerance = stored_tolerances(exact, {"output": margin}, store)["output"]
            yield self._within("output", output_widths, output, store(exact)["output"], tolerance)
        if sample_weights is not None and len(sample_weights):
            size = sizer.sample_weight_gradient(batch, grad.abs()).double()
            yield self._within(
                "gradient of per_sample_weights",
                id_widths,
                _dense_gradient(sample_weights),
                reference.sample_weight_gradient(batch, grad),
                (id_widths + 4) * ROUNDOFF * size + SMALLEST_NORMAL,
            )

    def _check_sparse_gradients(
        self, before: ReferenceEngine, after: ReferenceEngine, lookups: _Lookups
    ) -> Iterator[Finding]:
        rounding = torch.finfo(self._signature.dtype).eps * len(lookups)
        if self._signature.dtype == torch.float32:
            rounding = 32 * ROUNDOFF if self._signature.pooling == "mean" else 0
        gradients = zip(self._module.parameters(), _row_gradients(before, lookups), strict=True)
        for index, (parameter, (ids, grad, size)) in enumerate(gradients):
            width = self._tables[index].dim
            actual = _dense_gradient(parameter)
            expected, tolerance = torch.zeros_like(actual), torch.zeros_like(actual)
            expected[ids], tolerance[ids] = grad, rounding * size
            yield self._within("gradient of weight", width, actual, expected, tolerance)
            old, new = before.storage.weights[index], after.storage.weights[index]
            yield self._identical("weight", width, new, old)
        self._module.zero_grad()

    def _check_update(
        self,
        optimizer: Optimizer,
        before: ReferenceEngine,
        after: ReferenceEngine,
        lookups: _Lookups,
    ) -> Iterator[Finding]:
        for index, (ids, grad, size) in enumerate(_row_gradients(before, lookups)):
            touched = ids[:0] if index == self._case.frozen_table else ids
            for name, new in after.tensors(index).items():
                kept = before.tensors(index)[name].index_copy(0, touched, new[touched])
                yield self._identical(f"untouched {name}", self._tables[index].dim, new, kept)
            if len(touched):
                inexact = size if self._signature.pooling == "mean" else torch.zeros_like(size)
                yield from self._check_rows(optimizer, before, after, index, ids, grad, inexact)

    def _check_rows(
        self,
        optimizer: Optimizer,
        before: ReferenceEngine,
        after: ReferenceEngine,
        index: int,
        ids: torch.Tensor,
        grad: torch.Tensor,
        inexact: torch.Tensor,
    ) -> list[Finding]:
        floats = list(hyperparameters(optimizer).values())
        old, actual = before.read_rows(index, ids), after.read_rows(index, ids)
        width, unallocated = self._tables[index].dim, self._unallocated[index]

        def update(grad: torch.Tensor) -> Rows:
            return updated_rows(optimizer, floats, self._step, grad, old)

        def store(rows: Rows) -> Rows:
            return before.round_rows(index, ids, self._step, rows)

        exact = update(grad)
        expected = store(exact)
        for name, tensor in unallocated.items():
            tensor.view(len(tensor), -1)[ids] = expected[name]
        for margins in update_margins(update, exact, grad, inexact):
            findings = [
                self._within(name, width, actual[name], expected[name], tolerance)
                for name, tolerance in stored_tolerances(exact, margins, store).items()
                if name not in unallocated
            ]
            if all(finding.ratio <= 1 for finding in findings):
                break
        return [attrs.evolve(f, index=(int(ids[f.index[0]]), f.index[1])) for f in findings]

    def _identical(
        self, name: str, width: int, actual: torch.Tensor, expected: torch.Tensor
    ) -> Finding:
        bits = torch.int32 if actual.element_size() == 4 else torch.int16
        ratio = torch.where(actual.view(bits) == expected.view(bits), 0, math.inf)
        return self._worst(name, width, actual, expected, torch.zeros_like(ratio), ratio)

    def _within(
        self,
        name: str,
        widths: torch.Tensor | int,
        actual: torch.Tensor,
        expected: torch.Tensor,
        tolerance: torch.Tensor,
    ) -> Finding:
        ratio = error_ratio(actual, expected, tolerance)
        return self._worst(name, widths, actual, expected, tolerance, ratio)

    def _worst(
        self,
        name: str,
        widths: torch.Tensor | int,
        actual: torch.Tensor,
        expected: torch.Tensor,
        tolerance: torch.Tensor,
        ratio: torch.Tensor,
    ) -> Finding:
        row, column = divmod(int(ratio.argmax()), ratio.shape[-1])
        at = (row, column) if ratio.dim() == 2 else (column,)
        return Finding(
            target=self._target,
            case=self._case.name,
            step=self._step,
            tensor=name,
            width=(widths if isinstance(widths, int) else int(widths[at])) or None,
            index=at,
            actual=float(actual[at]),
            expected=float(expected[at]),
            error=float(distance(actual[at], expected[at])),
            tolerance=float(tolerance[at]),
            ratio=float(ratio[at]),
        )


def _absolute(batch: Batch) -> Batch:
    weights = batch.per_sample_weights
    return batch if weights is None else batch._replace(per_sample_weights=weights.abs())


def _row_gradients(
    reference: ReferenceEngine, lookups: _Lookups
) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For each table: the touched ids, their gradients, and the summed sizes of the terms."""
    sizes = reference.row_gradients([(_absolute(batch), grad.abs()) for batch, grad in lookups])
    gradients = reference.row_gradients(lookups)
    return [(ids, grad, size) for (ids, grad), (_, size) in zip(gradients, sizes, strict=True)]


def _dense_gradient(leaf: torch.Tensor) -> torch.Tensor:
    grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return grad.cpu().double().to_dense()
