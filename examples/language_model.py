"""Trains a small byte-level language model with a large table of hashed n-grams.

    python examples/language_model.py TEXT_FILE

The same model and loop run twice, in bfloat16, with accumulation, clipping and torch.compile: once
in plain torch, and once after the three lines in `with_tbegen`. The last tenth of the text is held
out. torch's AdamW moves every row in every step, and tbegen's only the rows that have a gradient.
"""

import argparse
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import tbegen

ORDERS = (2, 3, 4, 5)
WIDTH, HEADS, CONTEXT, SEQUENCES, ACCUMULATION = 64, 4, 64, 16, 2
LEARNING_RATE, TABLE_LEARNING_RATE = 3e-3, 1e-2


class Model(nn.Module):
    """One attention layer over the sum of a byte's, its position's and its n-grams' vectors."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.ngrams = nn.EmbeddingBag(rows, WIDTH, mode="sum", dtype=torch.bfloat16)
        nn.init.normal_(self.ngrams.weight, std=0.01)
        self.bytes = nn.Embedding(256, WIDTH)
        nn.init.normal_(self.bytes.weight, std=0.1)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.attend = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor, ngrams: Tensor, targets: Tensor) -> Tensor:
        x = self.bytes(text) + self.positions
        x = x + self.ngrams(ngrams.flatten(0, 1)).view_as(x)
        query, key, value = self.attend(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        logits = self.head(x + self.mix(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def with_torch(model: Model) -> torch.optim.Optimizer:
    tables = [model.ngrams.weight, model.bytes.weight]
    others = [p for p in model.parameters() if all(p is not table for table in tables)]
    groups = [{"params": tables, "lr": TABLE_LEARNING_RATE}, {"params": others}]
    return torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=0, fused=True)


def with_tbegen(model: Model) -> torch.optim.Optimizer:
    tbegen.convert(model)
    tables, others = tbegen.split_parameters(model)
    return tbegen.CombinedOptimizer(
        tbegen.SparseOptimizer(tables, tbegen.optim.AdamW(TABLE_LEARNING_RATE, weight_decay=0)),
        torch.optim.AdamW(others, LEARNING_RATE, weight_decay=0, fused=True),
    )


def batch_at(text: Tensor, starts: Tensor, rows: int, device: str) -> list[Tensor]:
    """The bytes from each start on, the rows of the n-grams that end at each, and the targets."""
    places = starts[:, None] + torch.arange(CONTEXT)
    hashes, ngrams = text[places].long(), []
    for order in range(2, ORDERS[-1] + 1):
        hashes = (hashes * 1_000_003 + text[places - order + 1] + order) % (2**31 - 1)
        if order in ORDERS:
            ngrams.append(hashes % rows)
    parts = text[places].long(), torch.stack(ngrams, dim=2), text[places + 1].long()
    return [part.to(device) for part in parts]


def train(
    make_optimizer: Callable[[Model], torch.optim.Optimizer], data: bytes, args: argparse.Namespace
) -> tuple[float, float, float]:
    """The held-out loss in bits a byte, a step's median milliseconds, and the peak megabytes."""
    torch.manual_seed(0)
    text, split = torch.frombuffer(bytearray(data), dtype=torch.uint8), len(data) * 9 // 10
    model = Model(args.rows).to(args.device, torch.bfloat16)
    optimizer = make_optimizer(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, args.steps)
    compiled = torch.compile(model, fullgraph=True, backend=args.compiler)

    seconds = []
    for _ in range(args.steps):
        all_starts = torch.randint(ORDERS[-1], split - CONTEXT, (ACCUMULATION, SEQUENCES))
        batches = [batch_at(text, starts, args.rows, args.device) for starts in all_starts]
        began = time.perf_counter()
        for batch in batches:
            (compiled(*batch) / ACCUMULATION).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        torch.get_device_module(args.device).synchronize()
        seconds.append(time.perf_counter() - began)

    held_out = torch.arange(split, len(data) - CONTEXT, CONTEXT)[: 200 * SEQUENCES]
    with torch.no_grad():
        nats = sum(
            len(starts) * model(*batch_at(text, starts, args.rows, args.device)).item()
            for starts in held_out.split(SEQUENCES)
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if args.device == "cuda":
        peak = torch.cuda.max_memory_allocated()
    return nats / len(held_out) / math.log(2), 1e3 * statistics.median(seconds), peak / 1e6


def read(path: Path) -> bytes:
    try:
        data = path.read_text(encoding="utf-8-sig").encode()
    except OSError as error:
        sys.exit(f"{path} cannot be read: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text, at byte {error.start}; save it as UTF-8")
    if b"\0" in data:
        sys.exit(f"{path} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8 text")
    if len(data) < 20 * CONTEXT:
        sys.exit(f"{path} has {len(data)} bytes; use a text of at least {20 * CONTEXT}")
    return data


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a file of UTF-8 text")
    parser.add_argument("--rows", type=positive, default=2_000_000, help="of the n-gram table")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")
    args = parser.parse_args()
    data = read(args.text)

    print(f"{'':8}{'held-out bits a byte':>22}{'ms a step':>12}{'peak MB':>10}")
    for name, make_optimizer in {"torch": with_torch, "tbegen": with_tbegen}.items():
        # A process of its own, so that its peak memory is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            bits, milliseconds, peak = process.submit(train, make_optimizer, data, args).result()
        print(f"{name:8}{bits:22.3f}{milliseconds:12.1f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
