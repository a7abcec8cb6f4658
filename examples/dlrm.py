"""Trains a DLRM on synthetic clicks, with sharded tables and a dense part under DDP.

torchrun --nproc-per-node 2 examples/dlrm.py --checkpoint /tmp/dlrm
torchrun --nproc-per-node 3 examples/dlrm.py --checkpoint /tmp/dlrm    # goes on from there
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import tbegen
from tbegen.distributed import RoutedBatch, ShardedEmbedding

ROWS = {"user": 100_000, "item": 20_000, "category": 300, "hour": 24}
DIM, BAG, DENSE = 16, 3, 13


def mlp(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))


class DLRM(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        tables = [tbegen.Table(rows, DIM, name) for name, rows in ROWS.items()]
        self.embedding = ShardedEmbedding(tables, tbegen.optim.RowwiseAdagrad(lr=0.1), mesh=mesh)
        self.bottom = mlp(DENSE, 64, DIM)
        pairs = len(ROWS) * (len(ROWS) + 1) // 2
        self.top = nn.Sequential(mlp(DIM + pairs, 64), nn.Linear(64, 1))

    def forward(self, dense: torch.Tensor, sparse: RoutedBatch) -> torch.Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom, self.embedding(sparse)], 1).unflatten(1, (-1, DIM))
        left, right = torch.triu_indices(len(ROWS) + 1, len(ROWS) + 1, 1, device=dense.device)
        interactions = (vectors @ vectors.mT)[:, left, right]
        return self.top(torch.cat([bottom, interactions], 1)).squeeze(1)


def random_batch(size: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Dense features, ids, offsets and labels. Odd ids make a click likelier."""
    dense = torch.randn(size, DENSE)
    ids = torch.stack([(rows ** torch.rand(size, BAG)).long() - 1 for rows in ROWS.values()])
    labels = torch.bernoulli(((ids % 2 * 2 - 1).sum((0, 2)) + dense[:, 0]).sigmoid())
    offsets = torch.arange(0, ids.numel() + 1, BAG)
    return tuple(tensor.to(device) for tensor in (dense, ids.flatten(), offsets, labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=256, help="for each rank")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node 2")

    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    mesh, device = (
        init_device_mesh(args.device, (dist.get_world_size(),)),
        torch.device(args.device),
    )
    torch.manual_seed(0)
    model = DLRM(mesh).to(device)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)  # the tables are not among these

    def checkpoint() -> dict[str, dict]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        state = checkpoint()
        dcp.load(state, checkpoint_id=args.checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    done = int(model.embedding.state_dict()["step"])
    torch.manual_seed(1_000_000 * dist.get_rank() + done)
    wrapped = DistributedDataParallel(model)

    def next_batch() -> tuple[torch.Tensor, RoutedBatch, torch.Tensor]:
        dense, ids, offsets, labels = random_batch(args.batch_size, device)
        return dense, model.embedding.route(ids, offsets), labels

    upcoming, losses = next_batch(), []
    for step in range(done + 1, done + args.steps + 1):
        dense, sparse, labels = upcoming
        is_last = step == done + args.steps
        if not is_last:
            upcoming = next_batch()  # its ids travel while this batch computes
        loss = nn.functional.binary_cross_entropy_with_logits(wrapped(dense, sparse), labels)
        loss.backward()  # trains the tables too
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step % 20 == 0 or is_last:
            total, losses = torch.stack(losses).mean(), []
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total / dist.get_world_size():.4f}", flush=True)

    if args.checkpoint:
        dcp.save(checkpoint(), checkpoint_id=args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
