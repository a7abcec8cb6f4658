"""Inside DistributedDataParallel: two ranks over gloo, on the loopback interface."""

import datetime
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conformance_kits import ADAM, UNPOOLED
from conformance_support import (
    assert_near,
    assert_same,
    in_fresh_processes,
    loss_of,
    pythons,
    random_inputs,
    snapshot,
    unchanged,
)
from torch.nn.parallel import DistributedDataParallel

import tbegen
from tbegen.benchmark.ranks import leave_group


class Model(torch.nn.Module):
    def __init__(self, backend, **changes):
        super().__init__()
        self.embedding = ADAM.module(backend, **changes)
        self.head = torch.nn.Linear(23, 2, device=backend.device)

    def forward(self, indices, offsets):
        return self.head(self.embedding(indices, offsets))


def loss_for(model, backend, seed):
    inputs = random_inputs(backend, ADAM.tables, seed)
    return loss_of(model(inputs.indices, inputs.offsets), seed)


def check_fused_tables_are_refused_unless_frozen(backend):
    model = Model(backend)
    wrapped = DistributedDataParallel(model)
    with unchanged(model), pytest.raises(RuntimeError, match="ShardedEmbedding"):
        loss_for(wrapped, backend, 0)
    with torch.no_grad():
        assert_same(loss_for(wrapped, backend, 0), loss_for(model, backend, 0))
    model.embedding.requires_grad_(False)
    loss_for(wrapped, backend, 0).backward()
    assert_same(model.embedding.weights(), Model(backend).embedding.weights())


def check_sparse_gradients_are_averaged(backend, rank):
    ours, alone = Model(backend, optimizer=None), Model(backend, optimizer=None)
    ours.embedding.weights()[0].add_(rank)  # which rank 0's copy replaces
    wrapped = DistributedDataParallel(ours)
    for model in (ours, alone):
        optimizer = tbegen.SparseOptimizer(
            model.embedding.parameters(), UNPOOLED.optimizer, backend=backend.keywords["backend"]
        )
        for seed in (0, 2, 4):
            model.zero_grad()
            if model is ours:
                loss_for(wrapped, backend, seed + rank).backward()
            else:
                (loss_for(model, backend, seed) + loss_for(model, backend, seed + 1)).div(
                    2
                ).backward()
            optimizer.step()
    assert_near(snapshot(ours), snapshot(alone))
    replicas = [None, None]
    dist.all_gather_object(replicas, snapshot(ours))
    assert_same(*replicas)


def run_rank(backend, rank, store):
    patience = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=int(rank))
    UNPOOLED.library(backend)
    check_fused_tables_are_refused_unless_frozen(backend)
    check_sparse_gradients_are_averaged(backend, int(rank))
    leave_group()
    assert not [
        name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()
    ]


def test_two_ranks(backend, tmp_path):
    for kit in (ADAM, UNPOOLED):
        kit.library(backend)
    ranks = [(rank, tmp_path / "store") for rank in range(2)]
    in_fresh_processes(run_rank, backend, ranks, GLOO_SOCKET_IFNAME="lo")


def test_a_failure_reports_every_process():
    commands = [["-c", "print('zero is well')"], ["-c", "import os; os.kill(os.getpid(), 9)"]]
    with pytest.raises(AssertionError, match=r"(?s)0, exit status 0.*is well.*1, exit status -9"):
        pythons(commands)
