"""Files of version 1 that no other test reads. docs/compatibility.md lists every format."""

import json
from pathlib import Path

import pytest
import torch

from tbegen.cli import main

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_quantised_export_layout_runs_and_a_later_one_is_refused():
    layout = (FIXTURES / "quantized_export_layout_v1.json").read_text()
    header = torch.tensor([[0.5, 1.0]] * 3, dtype=torch.float16).view(torch.uint8)
    int8 = torch.cat([header, torch.tensor([[100], [2], [6]], dtype=torch.uint8)], dim=1)
    fp16 = torch.arange(14, dtype=torch.float16).view(2, 7).view(torch.uint8)
    none = torch.empty(0, dtype=torch.int32)
    indices, offsets = torch.tensor([1, -1, 0, 1, 2]), torch.tensor([0, 2, 5])
    arguments = [int8, fp16], [none, none], indices, offsets, None, []

    output = torch.ops.tbegen.quantized_lookup(*arguments, layout)
    assert output.tolist() == [[7, 8, 9, 10, 11, 12, 13, (0.5 * 2 + 1) + (0.5 * 6 + 1)]]
    later = json.dumps({**json.loads(layout), "version": 2})
    with pytest.raises(ValueError, match="newer tbegen"):
        torch.ops.tbegen.quantized_lookup(*arguments, later)


def test_benchmark_results_are_drawn_and_compared(tmp_path):
    results = str(FIXTURES / "results_v1.json")
    assert main(["bench", "report", results, "-o", str(tmp_path)]) == 0
    assert "| small | tbegen |" in (tmp_path / "results_v1.md").read_text()
    assert main(["bench", "compare", results, results]) == 0
