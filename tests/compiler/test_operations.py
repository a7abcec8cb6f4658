"""Every supported operation, compiled, against the same expression run by torch."""

import math

import attrs
import pytest
import torch

import tbegen

DIMS = (1, 11, 1028)  # a lone lane, a partial vector, and a row too wide for registers
ROW = {"dim": -1, "keepdim": True}
INF = math.inf

# Each takes two [n, dim] tensors and a hyperparameter.
OPERATIONS = {
    "arithmetic": lambda a, b, h: (a - (b - h)) / (2 + b * b) - -a * (h / (3 / (h + 1))),
    "reflected": lambda a, b, h: (1 - a) + 2 / (b.abs() + 1) + 2**a + h**b,
    "alpha": lambda a, b, h: torch.add(a, b, alpha=-h).sub_(b, alpha=3),
    "addcmul": lambda a, b, h: a.addcmul(a, b, value=h).addcdiv_(a, b.abs() + 1, value=1 - h),
    "powers": lambda a, b, h: a**2 + a**3 + a**0 + (b.abs() + 1) ** -0.5 + b.abs() ** h + a**5,
    "roots": lambda a, b, h: a.abs().sqrt() + (b.square() + h).rsqrt() + (h + 1).reciprocal(),
    "exponentials": lambda a, b, h: a.exp() + (b * 1e-6).expm1() * 1e6 + h.exp(),
    "logarithms": lambda a, b, h: (a.abs() + h).log() + (b * 1e-6).log1p() * 1e6 + h.log(),
    "squashing": lambda a, b, h: a.tanh() + (100 * b).sigmoid() + h.tanh() + a.relu(),
    "steps": lambda a, b, h: a.sign() + 3 * a.floor() + 7 * b.ceil() + b.trunc() + a.long(),
    "modulo": lambda a, b, h: a % 0.75 + 3 * (b % -0.75) + a // 0.75 + torch.fmod(a, h),
    "clamp": lambda a, b, h: a.clamp(-h, 0.5) + b.clamp(min=a) + b.clamp_max(h) + a.clip(-INF, 0),
    "extremes": lambda a, b, h: torch.minimum(a, b) + 2 * torch.max(a, h) + torch.min(h, h * h),
    "lerp": lambda a, b, h: a.lerp(b, h) + a.lerp(b, 0.875) + torch.lerp(a, b, a),
    "where": lambda a, b, h: torch.where(a > b, a, 0.5) + b.where(h < 1, a).masked_fill(a < 0, h),
    "comparisons": lambda a, b, h: (
        (a < b) + 2.0 * (a <= b) + 4 * (a == h) + 8 * (a != 0) + (a >= h)
    ),
    "logic": lambda a, b, h: (
        ((a > 0) & (b > 0)) * 1.0
        + ((a > 0) | ~(b > 0)) * 2
        + ((a > 0) ^ (b > 0)) * 4
        + torch.logical_and(a, b) * 8
        + ((a > 0) + (b > 0)) * 16
    ),
    "specials": lambda a, b, h: (
        (a / b).isfinite() + 2.0 * torch.maximum(a / b, a).isnan() + 4 * (a / b).clamp(0, 1).isnan()
    ),
    "factories": lambda a, b, h: (
        torch.zeros_like(a) + torch.ones_like(b) + torch.full_like(a, h) + a.new_full((), 2.0)
    ),
    "aliases": lambda a, b, h: (c := a.clone(), c.detach().mul_(b), c.data.add_(h), c[...])[-1],
    "out": lambda a, b, h: torch.mul(a, b, out=torch.empty_like(a)).copy_(a + h).float(),
    "sums": lambda a, b, h: a * b.sum(**ROW) + b.mean(**ROW) + (a > 0).sum(**ROW),
    "row extremes": lambda a, b, h: (a - 9).amax(**ROW) + b * (b + 9).amin(**ROW),
    "norms": lambda a, b, h: sum(a.norm(p, **ROW) for p in (0, 1, 2, 3, INF, -INF)) + b,
    "normalize": lambda a, b, h: torch.nn.functional.normalize(a, dim=-1, eps=h),
    "dependent": lambda a, b, h: (
        (c := (a - a.mean(**ROW)).square()) / ((c - c.amin(**ROW)).mean(**ROW) + h)
    ).amax(**ROW),
    "of row values": lambda a, b, h: (
        a.amax(**ROW).expand_as(a).sum(**ROW) + a.amin(**ROW).sum(**ROW) + b
    ),
}
GROUPS = [list(OPERATIONS)[start::2] for start in range(2)]  # an optimizer has at most 16 states


def step_once(optimizer, dims, backend, weight_and_grad):
    tables = [tbegen.Table(9, dim) for dim in dims]
    module = tbegen.TableBatchedEmbedding(tables, optimizer, **backend.keywords)
    pairs = [weight_and_grad(dim) for dim in dims]
    for live, (weight, _) in zip(module.weights(), pairs, strict=True):
        live.copy_(weight)
    ids = torch.arange(9, device=backend.device).repeat(len(dims))
    output = module(ids, torch.arange(len(ids) + 1, device=backend.device))
    output.backward(torch.cat([grad for _, grad in pairs], dim=1).to(backend.device))
    return module, pairs


def on_a_grid(dim):
    """Exact in float32, with zeros and ties, so that thresholds fall alike on both sides."""
    return [torch.randint(-8, 9, (9, dim)) / 4 for _ in range(2)]


@pytest.mark.parametrize("names", GROUPS, ids=["even", "odd"])
def test_operations_agree_with_torch(backend, names):
    def update(self, row):
        for name in names:
            setattr(row, name, OPERATIONS[name](row.weight, row.grad, self.h))

    members = {name: tbegen.PerElement() for name in names}
    members |= {"__annotations__": {"h": float}, "h": 0.25, "update": update}
    optimizer = attrs.frozen(type("Everything", (tbegen.Optimizer,), members))()
    module, pairs = step_once(optimizer, DIMS, backend, on_a_grid)

    for states, (a, b) in zip(module.optimizer_states(), pairs, strict=True):
        for name in names:
            expected = OPERATIONS[name](a.double(), b.double(), torch.tensor(0.25).double())
            torch.testing.assert_close(
                states[name].cpu().double(),
                expected.double().expand_as(a),
                rtol=1e-5,
                atol=1e-5,
                msg=lambda text, name=name: f"{name}: {text}",
            )


def test_any_name_is_safe(backend):
    @attrs.frozen
    class Tricky(tbegen.Optimizer):
        float_: float = 2.0
        auto: float = 3.0
        β: float = 5.0
        _private: float = 7.0
        NAN: float = 11.0
        scalars: float = 13.0
        hoisted0: float = 17.0
        int = tbegen.PerElement(init="auto")
        e = tbegen.PerElement(init=1.0)
        errno = tbegen.PerRow(init=2.0)
        threadIdx = tbegen.PerRow()
        x0 = tbegen.PerElement()
        Größe = tbegen.PerRow()

        def update(self, row):
            row.int, row.e = row.e * self.float_, row.int * self.β
            row.threadIdx = row.errno * self._private * self.NAN
            row.x0 = row.errno * self.scalars
            row.Größe = self.hoisted0 + row.step
            row.errno = 0

    module, _ = step_once(Tricky(), [3], backend, on_a_grid)
    found = {name: state.unique().item() for name, state in module.optimizer_states()[0].items()}
    assert found == {"int": 2, "e": 15, "errno": 0, "threadIdx": 154, "x0": 26, "Größe": 18}
