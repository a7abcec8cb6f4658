"""Most cases use the reference backend, which needs no compiler."""

import statistics
import sys

import attrs
import pytest
import torch
from bench_support import TINY, bench, measure

from tbegen.benchmark import contenders, timing

REFERENCE = ["tbe", *TINY, "--backend", "reference", "--workloads", "small"]


def test_generated_kernels_beside_both_peers(tmp_path, capsys):
    pytest.importorskip("fbgemm_gpu")
    data, found = measure(tmp_path, "tbe", *TINY, "--workloads", "onehot", "--threads", "1")
    assert {key[1] for key in found} == {"tbegen", "fbgemm", "torch (SGD)"}
    ours, theirs = (found["onehot", name, "step"] for name in ("tbegen", "fbgemm"))
    assert len(ours["samples"]) == 3
    medians = [statistics.median(each["samples"]) for each in (theirs, ours)]
    assert theirs["ratio"] == pytest.approx(medians[0] / medians[1], rel=1e-4)
    assert (ours["is_peer"], theirs["is_peer"], data["facts"]["threads"]) == (False, True, 1)
    assert data["config"]["WorkloadOptions"]["workloads"] == ["onehot"]
    assert data["environment"]["versions"]["torch"] == torch.__version__
    assert data["environment"]["hardware"]["cpu"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("optimizer", "pooling"), [("adam", "sum"), ("adagrad", "mean"), ("sgd", "none")]
)
def test_every_contender_agrees_with_torch_optim(tmp_path, optimizer, pooling):
    names = ["torch", "tbegen", "unfused", "sparse_optimizer"]
    flags = ["--optimizer", optimizer, "--pooling", pooling, "--contenders", *names]
    _, found = measure(tmp_path, *REFERENCE, *flags)
    assert [name for _, name, metric in found if metric == "step"] == names
    assert ("small", "sparse_optimizer", "optimizer") in found
    assert ("small", "tbegen", "optimizer") not in found


def test_the_floor_is_the_distinct_rows_and_state_with_ids_and_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1000.0)  # a byte a millisecond
    (mine := tmp_path / "mine.yaml").write_text("{name: small, rows: 1, dim: 6, bag_size: 5}")
    flags = ["--custom_workloads", mine, "--dtype", "float32,bfloat16", "--contenders", "tbegen"]
    _, found = measure(tmp_path, *REFERENCE, *flags)
    ids, output = 8 * (4 * 5 + 5), 4 * 6 * 4
    assert found["small", "tbegen float32", "forward"]["floor"] == 24 + ids + output
    assert found["small", "tbegen bfloat16", "step"]["floor"] == 12 + 4 + ids + 2 * output


def test_a_missing_fbgemm_is_said_and_the_rest_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu.split_table_batched_embeddings_ops_training", None)
    _, found = measure(tmp_path, *REFERENCE)
    assert {key[1] for key in found} == {"tbegen", "torch (SGD)"}
    assert "fbgemm is left out, because fbgemm_gpu" in capsys.readouterr().out


@pytest.mark.parametrize("what", ["lookups", "updates"])
def test_a_contender_that_computes_something_else_is_not_timed(tmp_path, monkeypatch, capsys, what):
    def wrong(setup):
        if what == "lookups":
            return contenders.fused(attrs.evolve(setup, pooling="mean"))
        optimizer = attrs.evolve(setup.optimizer, lr=1.02 * setup.optimizer.lr)
        return contenders.fused(attrs.evolve(setup, optimizer=optimizer))

    monkeypatch.setitem(contenders.CONTENDERS, "fbgemm", wrong)
    assert bench(*REFERENCE, "--output", tmp_path / "results.json") == 1
    assert f"the {what} of fbgemm and tbegen differ" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shape", ["rows: 4_000_000_000", "rows: 1, bag_size: 4_000_000_000"])
def test_a_workload_that_cannot_fit_in_memory_is_refused(tmp_path, capsys, shape):
    (mine := tmp_path / "mine.yaml").write_text(f"{{name: vast, dim: 4096, {shape}}}")
    assert bench("tbe", "--custom_workloads", mine) == 2
    assert "of vast need" in capsys.readouterr().err


def test_contenders_take_turns_and_go_first_in_rotation():
    order = " ".join(f"{name}{batch}" for name, batch in timing.in_turn("ab", range(5), 2))
    assert order == "a0 a1 b0 b1 b2 b3 a2 a3 a4 b4"


def test_building_and_training_need_no_second_copy_of_a_table(tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("{name: large, rows: 2_000_000, dim: 16}")
    _, found = measure(tmp_path, "memory", "--custom_workloads", mine)
    sizes = {metric: each["p50"] for (_, _, metric), each in found.items()}
    assert sizes["tables"] == pytest.approx(2 * (16 + 1) * 4)
    assert sizes["building"] < 16
    assert sizes["step"] < 16
