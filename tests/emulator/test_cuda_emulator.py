"""The emulator runs correct CUDA correctly, and catches each planted fault."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
COMPILER = os.environ.get("CXX", "g++")
SEEDS = range(4)
POISON = 0x7FFF7FFF


class Library:
    """The scenarios and the emulator in one shared library, loaded by a new Python for each run."""

    def __init__(self, folder, flags, environment):
        self.path = folder / "scenarios.so"
        self.environment = environment
        sources = [
            CSRC / f"emulator/{name}.cpp" for name in ("fences", "fibre", "grid", "runtime", "sort")
        ]
        sources += HERE.glob("*.cu")
        command = [COMPILER, "-std=c++17", "-fPIC", "-pthread", "-fvisibility=hidden", *flags]
        command += ["-fno-strict-aliasing", "-Wall", "-I", CSRC / "emulator/include", "-I", CSRC]

        def build(source):
            target = folder / f"{source.stem}.o"
            subprocess.run([*command, "-x", "c++", "-c", source, "-o", target], check=True)
            return target

        with ThreadPoolExecutor(2) as pool:
            objects = list(pool.map(build, sources))
        subprocess.run([*command, "-shared", *objects, "-o", self.path], check=True)

    def spawn(self, names, data, seed=0):
        return subprocess.run(
            [sys.executable, "-S", HERE / "scenario_runner.py", self.path, *names],
            input=np.asarray(data).astype(np.int32).tobytes(),
            env={**os.environ, **self.environment, "TBEGEN_EMULATOR_SEED": str(seed)},
            capture_output=True,
            timeout=120,
        )

    def attempt(self, names, data, seed=0):
        """Each scenario's error or None, and what the last one made of `data`."""
        process = self.spawn(names, data, seed)
        assert process.returncode == 0, process.stderr.decode()
        errors, result = process.stdout.split(b"\n", 1)
        return json.loads(errors), np.frombuffer(result, np.int32).reshape(np.shape(data))

    def run(self, name, data, seed=0):
        errors, result = self.attempt([name], data, seed)
        assert errors == [None]
        return result


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("plain"), ["-O2", "-D_FORTIFY_SOURCE=2"], {})


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    runtime = subprocess.check_output([COMPILER, "-print-file-name=libasan.so"], text=True).strip()
    return Library(
        tmp_path_factory.mktemp("sanitized"),
        ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
        {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"},
    )


@pytest.fixture(params=["plain", "sanitized"])
def library(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_thread_of_a_3d_launch_runs_once(library, seed):
    result = library.run("indices", np.zeros((24, 36)), seed)
    assert result.tolist() == [[1] * 32 + [33] * 4] * 24


def test_the_seed_orders_blocks_warps_and_lanes(plain):
    orders = [plain.run("order", np.zeros(1 + 12 * 128), seed)[1:] for seed in [*range(8), 0]]
    assert all(sorted(order) == list(range(12 * 128)) for order in orders)
    assert orders[0].tolist() == orders[-1].tolist()
    for part in (lambda ids: ids // 128, lambda ids: ids % 128 // 32, lambda ids: ids % 32):
        assert len({tuple(part(order)) for order in orders}) > 4


def test_a_bad_seed_is_refused(plain):
    (error,), _ = plain.attempt(["order"], np.zeros(1 + 12 * 128), seed="3x")
    assert "TBEGEN_EMULATOR_SEED is '3x'" in error


@pytest.mark.parametrize("seed", SEEDS)
def test_shuffles_and_votes(library, seed):
    def expected(i):
        warp = i - i % 32
        return [
            warp + 5,
            i | 7,
            i - 3 if i % 8 >= 3 else i,
            i + 3 if i % 16 < 13 else i,
            i ^ 5,
            i & ~8,
            i ^ 1,
            2 * (i ^ 2) + 1,
            sum(1 << lane for lane in range(31) if (warp + lane) % 3 == 0),
            warp == 32,
            warp != 32,
            1 if i % 2 else 0x55555555,
        ]

    result = library.run("collectives", np.zeros((128, 12)), seed)
    assert result.tolist() == [expected(i) for i in range(128)]


@pytest.mark.parametrize("seed", SEEDS)
def test_lane_groups_diverge_under_their_own_masks(library, seed):
    values = np.arange(128).reshape(4, 4, 8)
    for group in (1, 2, 3):
        values[:, group] = values[:, group].sum(-1, keepdims=True) * 8 ** (group - 1)
    result = library.run("partial_masks", np.zeros((4, 32)), seed)
    np.testing.assert_array_equal(result, values.reshape(4, 32)[:, ::-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_shared_memory_needs_its_barrier(library, seed):
    data = np.arange(3 * 1024).reshape(3, 1024)
    np.testing.assert_array_equal(library.run("barrier", data, seed), data[:, ::-1])
    assert (library.run("missing_barrier", data, seed) == POISON).any(axis=1).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_lanes_do_not_run_in_lockstep(plain, seed):
    assert plain.run("warp_barrier", range(32), seed).tolist() == [*range(1, 32), 0]
    assert POISON in plain.run("missing_warp_barrier", range(32), seed)


def test_atomics(library):
    expected = [0, 25, 2**20 - 1, -92, 9, 1, 2, 198, 0, -(2**31)]
    assert library.run("atomics", [0] * 10).tolist() == expected


def test_bit_intrinsics(library):
    def expected(mask, base, offset, _):
        ones = [bit for bit in range(32) if mask >> bit & 1]
        above, below = [b for b in ones if b >= base], [b for b in ones[::-1] if b <= base]
        if offset == 0:
            found = [base] if base in ones else []
        else:
            found = (above if offset > 0 else below)[abs(offset) - 1 :]
        return [len(ones), (mask & -mask).bit_length(), 32 - mask.bit_length(), [*found, -1][0]]

    data = np.random.default_rng(0).integers([0, 0, -6, 0], [2**32, 32, 7, 1], (1024, 4))
    data[:2, 0] = 0, 2**32 - 1
    assert library.run("bits", data).tolist() == [expected(*row) for row in data.tolist()]


def assert_same_floats(actual, expected):
    numbers = ~np.isnan(expected)
    assert np.isnan(actual[~numbers]).all()
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


def test_half_conversions_match_numpy(library):
    bits = np.arange(2**16)
    with np.errstate(all="ignore"):
        floats = bits.astype(np.uint16).view(np.float16).astype(np.float32)
        result = library.run("half_to_float", np.r_[len(bits), bits])[1:]
        assert_same_floats(result.view(np.float32), floats)

        # Every half, every tie between two, the floats beside those, and random bit patterns.
        ties = np.r_[(floats[:-1] + floats[1:]) / 2, np.float32([65520, -65520])]
        exact = np.r_[floats, ties].view(np.int32)
        noise = np.random.default_rng(0).integers(-(2**31), 2**31, 2**16, dtype=np.int32)
        bits = np.r_[exact - 1, exact, exact + 1, noise]
        result = library.run("float_to_half", np.r_[len(bits), bits])[1:]
        assert_same_floats(
            result.astype(np.uint16).view(np.float16), bits.view(np.float32).astype(np.float16)
        )


@pytest.mark.parametrize("name", ["unwritten_shared", "unwritten_global"])
def test_unwritten_memory_is_nan_and_a_wild_index(library, name):
    result = library.run(name, [0, 0, 0])
    assert result.tolist() == [POISON] * 3
    assert np.isnan(result.view(np.float32)).all() and np.isnan(result.view(np.float16)).all()


AT = r"at \S+kernel_scenarios.cu:\d+"
ASTRAY = r"block \(1, 0, 0\), thread \(37, 0, 0\): "
SHUFFLE = rf"divergent __shfl_xor_sync with mask 0xffffffff {AT} needs lane"
BARRIER = rf"divergent __syncthreads {AT} needs thread \(37, 0, 0\), which"
FAULTS = {
    "shuffle_at_other_line": rf"{SHUFFLE} 5, which waits in __shfl_xor_sync with mask 0xffffffff",
    "shuffle_with_other_mask": rf"{SHUFFLE} 5, which waits in __shfl_xor_sync with mask 0x0000ffff",
    "exited_lane": rf"block \(1, 0, 0\), thread \(32, 0, 0\): .*{SHUFFLE} 5, which has exited",
    "lane_beyond_block": rf"{SHUFFLE} 16, which is beyond the end of the block",
    "shuffle_against_barrier": rf"deadlock: {SHUFFLE} 5, which waits in __syncthreads {AT}",
    "own_lane_missing": rf"{ASTRAY}__shfl_sync with mask 0x00000001 {AT} leaves out its own lane",
    "read_outside_mask": rf"{ASTRAY}.* reads lane 6, outside the mask",
    "bad_width": rf"{ASTRAY}.* has width 12",
    "exit_before_barrier": rf"{BARRIER} has exited",
    "two_barriers": rf"{BARRIER} waits in __syncthreads {AT}",
    "misaligned_ldg": rf"^716: .*{ASTRAY}misaligned 16-byte access to 0x\w+8 {AT}",
    "misaligned_stcs": rf"^716: .*{ASTRAY}misaligned 8-byte access to 0x\w+4 {AT}",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_described_and_the_next_kernel_runs(library, name):
    data = np.arange(3 * 1024).reshape(3, 1024)
    for seed in (0, 1):
        errors, result = library.attempt([name, "barrier"], data, seed)
        assert re.search(FAULTS[name], errors[0]), errors[0]
        assert errors[1] is None
        np.testing.assert_array_equal(result, data[:, ::-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_last_block_reads_what_the_others_wrote_before_their_fences(library, seed):
    result = library.run("last_block", np.zeros((8, 32)), seed)
    np.testing.assert_array_equal(result[1], np.arange(6 * 32).reshape(6, 32).sum(0))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_writer_fence", "the writer made no fence"),
        ("late_writer_fence", "the writer made no fence"),
        ("no_reader_fence", "the reader made no atomic and then fence"),
        ("read_through_l1", "a load through L1"),
    ],
)
def test_a_message_between_blocks_needs_every_link(library, name, message):
    (error,), _ = library.attempt([name], np.zeros((8, 32)))
    assert re.search(f"{message}.* {AT}", error)


def test_the_trace_lists_work_by_stream(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("TBEGEN_EMULATOR_TRACE", str(tmp_path / "trace"))
    assert plain.attempt(["largest_parameters", "copies"], [0] * 5)[0] == [None, None]
    lines = (tmp_path / "trace").read_text().splitlines()
    assert lines == ["main kernel 4096", "main copy 4", "main copy 4", "main fill 4"]


def test_a_fault_drops_the_work_behind_it(plain):
    (error,), result = plain.attempt(["work_after_fault"], np.zeros(256))
    assert "has exited" in error
    assert result[0] == 0


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("out_of_bounds_write", r"(?s)heap-buffer-overflow.*WRITE of size 4.*kernel_scenarios.cu"),
        ("misaligned_dereference", r"kernel_scenarios.cu.*misaligned address.*16 byte alignment"),
        ("shared_overrun", r"kernel_scenarios.cu.*index 69 out of bounds"),
    ],
)
def test_sanitizers_see_into_kernels(sanitized, name, report):
    process = sanitized.spawn([name], np.zeros(256))
    assert process.returncode != 0
    assert re.search(report, process.stderr.decode())


def test_a_stream_sees_only_the_work_that_it_waited_for(library):
    assert library.run("event_wait", [0] * 4).tolist() == [1, 2, 1, 0]
    assert library.run("missing_event_wait", [0] * 4).tolist() == [1, 2, 0, 0]


def test_a_destroyed_stream_is_refused(library):
    assert library.attempt(["destroyed_stream"], [0])[0][0].startswith("400: ")


def test_copies_are_deferred_but_pageable_sources_are_staged(library):
    assert library.run("copies", [0] * 5).tolist() == [1, 2, -1, 0, 1]


@pytest.mark.parametrize(
    ("grid", "block", "shared", "code"),
    [
        ((1, 65535, 1), (1, 1, 1), 49152, 0),
        ((1, 1, 1), (4, 4, 64), 0, 0),
        ((0, 1, 1), (1, 1, 1), 0, 9),
        ((2**31, 1, 1), (1, 1, 1), 0, 9),
        ((1, 65536, 1), (1, 1, 1), 0, 9),
        ((1, 1, 65536), (1, 1, 1), 0, 9),
        ((1, 1, 1), (1, 0, 1), 0, 9),
        ((1, 1, 1), (1025, 1, 1), 0, 9),
        ((1, 1, 1), (32, 33, 1), 0, 9),
        ((1, 1, 1), (1, 1, 65), 0, 9),
        ((1, 1, 1), (1, 1, 1), 49153, 1),
    ],
)
def test_launch_limits(plain, grid, block, shared, code):
    (error,), result = plain.attempt(["configured_launch"], [*grid, *block, shared, 0, -1, -1])
    assert error.startswith(f"{code}: ") if code else error is None
    assert result[7:].tolist() == [code == 0, code, 0]


def test_parameter_limit(plain):
    assert plain.run("largest_parameters", [0]).tolist() == [4096]
    assert "4104 bytes of kernel parameters" in plain.attempt(["too_many_parameters"], [0])[0][0]


@pytest.mark.parametrize(("width", "key_bits"), [(32, 5), (32, 32), (64, 40), (64, 64)])
def test_sort_is_stable_and_reads_only_the_low_bits(library, width, key_bits):
    keys = np.random.default_rng(0).integers(0, 2**width, 500, dtype=np.uint64)
    result = library.run(f"sort{width}", np.r_[500, key_bits, 0, 0, keys.view(np.int32)])
    expected = sorted(range(500), key=lambda i: int(keys[i]) % 2**key_bits)
    assert result[4::2].tolist() == expected
    assert result[3] == 500  # The number of keys that moved with their values.


def test_sort_refuses_short_scratch_and_too_many_bits(plain):
    assert "scratch has" in plain.attempt(["sort32"], [1, 8, 1, 0, 0, 0])[0][0]
    assert "33 of their 32 bits" in plain.attempt(["sort32"], [1, 33, 0, 0, 0, 0])[0][0]


def test_host_threads_share_the_device(library):
    assert library.run("host_threads", [0] * 4).tolist() == [50 * 128] * 4


def test_fork_and_exit_while_another_thread_launches(plain):
    assert plain.run("fork_while_busy", [0, 0])[0] == 10


def test_each_library_keeps_its_emulator_hidden(plain):
    exported = subprocess.check_output(["nm", "-DC", "--defined-only", plain.path], text=True)
    assert "error_string" in exported
    assert not re.findall(r" (?:cuda[A-Z]|tbegen|threadIdx|blockIdx)\S*$", exported, re.MULTILINE)
