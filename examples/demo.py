"""Defines a new optimizer, then generates, builds, verifies and trains with its kernels."""

import argparse
import json
import shlex
import sys
from pathlib import Path

import attrs
import torch

import tbegen
import tbegen.cli

ROWS, DIM, BAG, BATCH, STEPS = 1000, 16, 4, 512, 300


@attrs.frozen
class Settle(tbegen.Optimizer):
    """Moves a row along its momentum, by a distance that shrinks as the row is seen more often."""

    lr: float = 0.1
    beta: float = 0.8
    momentum = tbegen.PerElement()
    visits = tbegen.PerRow()

    def update(self, row: tbegen.Row) -> None:
        row.visits += 1
        row.momentum = torch.lerp(row.grad, row.momentum, self.beta)
        length = row.momentum.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        row.weight -= self.lr * row.visits.rsqrt() * row.momentum / length


def run_tbegen(*words: str | Path) -> None:
    arguments = list(map(str, words))
    print(f"\n$ tbegen {shlex.join(arguments)}", flush=True)
    if status := tbegen.cli.main(arguments):
        sys.exit(status)


def train() -> float:
    """Learns to pool two bags of ids as hidden tables do, and returns the share of loss left."""
    torch.manual_seed(0)
    tables = [tbegen.Table(ROWS, DIM, name) for name in ("searches", "purchases")]
    embedding = tbegen.TableBatchedEmbedding(tables, optimizer=Settle(), pooling="sum")
    hidden = 0.1 * torch.randn(len(tables), ROWS, DIM)
    offsets = torch.arange(len(tables) * BATCH + 1) * BAG
    print(f"\nTraining {embedding}")
    losses = []
    for step in range(STEPS + 1):
        ids = torch.randint(ROWS, (len(tables), BATCH, BAG))
        pooled = [table[bags].sum(dim=1) for table, bags in zip(hidden, ids, strict=True)]
        output = embedding(ids.flatten(), offsets)
        loss = torch.nn.functional.mse_loss(output, torch.cat(pooled, dim=1))
        loss.backward()  # this also updates the rows that were looked up
        losses.append(loss.item())
        if step % 50 == 0:
            print(f"step {step:3}  loss {losses[-1]:.2e}")
    return losses[-1] / losses[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path("build/demo"), help="for the generated code"
    )
    folder = parser.parse_args().folder
    spec = folder / "spec.yaml"
    optimizer = json.dumps(f"{Path(__file__).resolve()}:Settle", ensure_ascii=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        spec.write_text(f"optimizer: {optimizer}\npooling: sum\ndims: [{DIM}]\n", encoding="utf-8")
    except OSError as error:
        parser.error(f"{folder}: {error.strerror}; name a folder that you can write to")

    print(f"Settle is a new optimizer, defined in {__file__}.")
    run_tbegen("generate", spec, "-o", folder / "kernels")
    run_tbegen("build", spec)
    run_tbegen("verify", spec)
    print(f"\nThe loss fell to {train():.2%} of its first value.")
    print(f"Read Settle as C++ in {next(folder.glob('kernels/*/optimizer.h'))}")


if __name__ == "__main__":
    main()
