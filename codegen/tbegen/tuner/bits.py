"""Checks that libraries which differ only in their tuning compute the same bits."""

import copy
from collections.abc import Sequence

import torch

from tbegen.benchmark.results import Disagreement
from tbegen.nn import TableBatchedEmbedding
from tbegen.toolchain.library import Library, preferring
from tbegen.toolchain.tuning import spelled
from tbegen.tuner.workload import DISTRIBUTIONS, Workload

# Rows that occur once, and rows that occur thousands of times, in tables that are quick to copy.
_MOST_NUMBERS, _MOST_BAGS = 1 << 20, 512


def require_same_bits(workload: Workload, libraries: Sequence[Library]) -> None:
    """Outputs, the sample weights' gradient, tables and state, against the first library's."""
    workload = workload.capped(_MOST_NUMBERS // workload.width.dim, _MOST_BAGS)
    signature, original, offsets = workload.plan.signature, workload.module(), workload.offsets()
    count = int(offsets[-1])
    batches = [workload.ids(distribution, count) for distribution in DISTRIBUTIONS]
    gradient, scales = workload.gradient(count), torch.randn(count, device=workload.device)

    def results(library: Library) -> dict[str, torch.Tensor]:
        module, found = copy.deepcopy(original), {}
        for step, ids in enumerate(batches):
            weights = None
            if isinstance(module, TableBatchedEmbedding):  # so that tables' steps come to differ
                (module.unfreeze if step else module.freeze)(0)
            if step and signature.pooling == "sum":
                weights = scales.clone().requires_grad_()
            with preferring(library):
                found[f"the output of step {step}"] = output = module(ids, offsets, weights)
            if output.requires_grad:
                output.backward(gradient)
            if weights is not None:
                found["the gradient of per_sample_weights"] = weights.grad
        return found | module.state_dict()

    expected = results(libraries[0])
    for library in libraries[1:]:
        for name, tensor in results(library).items():
            if not torch.equal(_bytes(tensor), _bytes(expected[name])):
                constants = spelled(library.manifest.tuning[signature.targets[0]])
                raise Disagreement(
                    f"{constants} changed {name} for {workload}, so nothing was stored; this is a "
                    "fault in tbegen or the compiler, so run `tbegen verify` on the spec and "
                    "report both"
                )


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten().view(torch.uint8)
