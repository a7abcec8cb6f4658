import ctypes
import sys

import pytest
from toolchain_support import run

from tbegen.errors import BuildError
from tbegen.toolchain import find_nvcc, probe, tools
from tbegen.toolchain.settings import Settings

DRIVER = """
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index + 7; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? device + 1 : attribute == 76 && device == 7 ? 6 : 0;
  return 0;
}
}
"""


def test_nvcc_is_sought_in_cuda_home_then_the_path_then_the_wheels(tmp_path, monkeypatch):
    places = [tmp_path / folder / "bin/nvcc" for folder in ("home", "path", "site/nvidia/cu13")]
    for place in places:
        place.parent.mkdir(parents=True)
        place.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    for place in places:
        assert find_nvcc() == place
        place.unlink()
    assert find_nvcc() is None
    with pytest.raises(BuildError, match=r"needs nvcc.*pip install"):
        tools.nvcc()


@pytest.mark.parametrize(
    ("listed", "gpus", "expected"),
    [
        ("", (), "sm_80 sm_90 compute_90"),
        ("", ("9.0", "8.6", "9.0"), "sm_86 sm_90"),
        ("10.0;8.0 9.0a+PTX", ("8.6",), "sm_80 sm_100 sm_90a compute_90a"),
        ("Hopper", (), "sm_90 compute_90"),
    ],
)
def test_architectures(monkeypatch, listed, gpus, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(probe, "visible_gpus", lambda: gpus)
    assert sorted(probe.cuda_architectures()) == sorted(expected.split())


def test_gpus_are_read_from_the_driver(tmp_path, monkeypatch):
    (tmp_path / "driver.cpp").write_text(DRIVER)
    run(*tools.compiler(), "-shared", "-fPIC", "driver.cpp", "-o", "driver.so", cwd=tmp_path)
    driver = ctypes.CDLL(tmp_path / "driver.so")
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    assert probe.visible_gpus.__wrapped__() == ("8.6", "9.0")


def test_a_bad_architecture_is_refused_only_where_it_matters(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_90")
    assert Settings.current(["cpu"]).architectures == ()
    with pytest.raises(BuildError, match="TORCH_CUDA_ARCH_LIST holds 'sm_90'"):
        Settings.current(["cuda"])


def test_a_library_covers_the_targets_and_architectures_that_it_contains(monkeypatch):
    def settings(architectures, *targets):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
        return Settings.current(targets)

    both = settings("8.0 9.0", "cpu", "cuda")
    assert both.covers(settings("7.5", "cpu"))
    assert both.covers(settings("9.0", "cuda"))
    assert not both.covers(settings("10.0", "cuda"))
    assert not settings("9.0", "cuda").covers(both)
