"""The tests that reach most native code, again under AddressSanitizer and UBSan."""

import os
import subprocess

import pytest
from conformance_support import HERE, python

SELECTION = {
    "lookups": [
        "training_equals_torch[{backend}-async]",
        "training_equals_torch[{backend}-mean]",
        "training_equals_torch[{backend}-unpooled]",
        "wide_and_narrow_rows_with_sample_weights[{backend}]",
    ],
    "bad_input": ["a_bad_id_is_named_with_its_table_and_position[{backend}--1-async]"],
    "raw_ops": [
        "fuzzed_arguments_work_or_raise_with_nothing_written[{backend}-async]",
        "fuzzed_arguments_work_or_raise_with_nothing_written[{backend}-unpooled]",
    ],
    "16_bit": ["the_reference_s_bits_when_float32_is_exact[{backend}-float16]"],
}


def runtime(name):
    command = [os.environ.get("CXX", "g++"), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


@pytest.mark.backends("cpu", "cuda-emulator")
def test_no_memory_error_or_undefined_behaviour(backend):
    tests = [
        f"{HERE}/test_conformance_{topic}.py::test_{name.format(backend=backend.name)}"
        for topic, names in SELECTION.items()
        for name in names
    ]
    report = python(
        *("-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "--backend", backend.name, *tests),
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        CUDA_VISIBLE_DEVICES="",
        ASAN_OPTIONS="detect_leaks=0",
        TBEGEN_SANITIZE="address,undefined",
    )
    assert f"{len(tests)} passed" in report
