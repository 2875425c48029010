import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import nvrtc
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import Launcher
from glm_ray.kernels.runtime.nvrtc import Kernel, compile_kernel
from tests.support.compile_kernels import launch_all, launch_gemms
from tests.support.descriptors import undefined_descriptor_words
from tests.support.hopper import pretend_hopper
from tests.support.server import ROOT


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("capability", [90, *(pytest.param(each, marks=pytest.mark.full) for each in (100, 103)), 120])
def test_every_kernel_compiles_within_shared_memory(capability):
    limit = ARCHITECTURES[capability].shared_memory_bytes
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    compiled = json.loads(result.stdout)
    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    assert {name for name, *_ in compiled} == set(re.findall(r"@Launcher\n.*\ndef (\w+)", source))
    assert [kernel for kernel in compiled if kernel[1] > limit or kernel[2]] == []


def test_a_descriptor_from_an_unwritten_register_is_found():
    lines = ["MOV R3, 0x1", "IADD3 R4, P0, R3, R5, RZ", "STL [R1+0x8], R4", "LDL R6, [R1+0x8]", "R2UR UR6, R6"]
    lines += ["UMOV UR7, 0x40", "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24"]
    listing = "".join(f"/*0000*/ {line} ;\n" for line in lines)
    assert [undefined_descriptor_words(text) for text in (listing, listing.replace("R5", "R3"))] == [1, 0]


def test_every_triton_kernel_first_waits_for_the_one_before_it():
    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    openings = re.findall(r"@Launcher\n.*?\) -> None:\n(.*?)\b(?:prefetch_and_)?pdl_wait\(", source, re.DOTALL)
    assert len(openings) == source.count("@Launcher")
    assert set(re.findall(r"(\w+)\(", "".join(openings))) <= {"program_id", "arange", "to"}


@pytest.fixture
def variants(monkeypatch):
    """Records launches, of both kinds of kernel."""
    launched = set()

    def record_triton(launcher, grid, tensors, constants, integers=(), warps=4, stages=3):
        launched.add((launcher, constants, warps, stages))

    def record_cuda(kernel, *_, **constants):
        launched.add((kernel.name, tuple(constants.items())))

    monkeypatch.setattr(Launcher, "__call__", record_triton)
    monkeypatch.setattr(Kernel, "__call__", record_cuda)
    return launched


def test_every_cuda_kernel_compiles_with_its_sums_in_registers(variants, monkeypatch):
    pretend_hopper(monkeypatch)
    launch_all()
    cuda = [variant for variant in variants if isinstance(variant[0], str)]
    assert {name for name, _ in cuda} == {path.stem for path in (ROOT / "kernels" / "sm90").glob("*.cu")}
    for name, constants in cuda:
        report = nvrtc.cached_kernel(name, dict(constants), "sm_90a").report
        assert "serialized" not in report and int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 64, report


def test_a_cuda_kernel_that_does_not_compile_is_named_with_the_cause():
    with pytest.raises(DeploymentError, match=r'(?s)kernel pack: .*"THREADS" is undefined'):
        compile_kernel("pack", {}, "sm_90a")


def test_a_cuda_kernel_compiles_again_only_if_it_changed_or_its_entry_is_damaged(tmp_path, monkeypatch):
    compiled, folder = [], shutil.copytree(ROOT / "kernels" / "sm90", tmp_path / "hopper")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "_FOLDER", folder)
    monkeypatch.setattr(
        nvrtc, "compile_kernel", lambda *arguments: compiled.append(arguments) or compile_kernel(*arguments)
    )
    first, other, again = (nvrtc.cached_kernel("pack", {"THREADS": threads}, "sm_90a") for threads in (64, 128, 64))
    assert first == again == compile_kernel("pack", {"THREADS": 64}, "sm_90a") != other and len(compiled) == 2
    for name in ("pack.cu", "instructions.cuh"):
        (folder / name).write_text((folder / name).read_text() + "\n")
        nvrtc.cached_kernel("pack", {"THREADS": 64}, "sm_90a")
    assert len(compiled) == 4
    for entry in (tmp_path / "cache").glob("*/pack"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert (
        nvrtc.cached_kernel("pack", {"THREADS": 64}, "sm_90a")
        == nvrtc.cached_kernel("pack", {"THREADS": 64}, "sm_90a")
        == first
    )
    assert len(compiled) == 5


@pytest.mark.parametrize("on_hopper", [False, True])
@pytest.mark.parametrize("form", ["plain", "channel", "block"])
@pytest.mark.parametrize(("num_experts", "top_k"), [(4, 2), (12, 3), (128, 8), (161, 9), (289, 9)])
def test_powers_of_two_meet_every_variant(monkeypatch, variants, num_experts, top_k, form, on_hopper):
    """Start-up runs only those token counts, and any other variant would compile while serving."""
    if on_hopper:
        pretend_hopper(monkeypatch)

    def variants_of(token_counts):
        variants.clear()
        for tokens in token_counts:
            launch_gemms(form, tokens, num_experts, top_k)
        return set(variants)

    warmed = variants_of(2**exponent for exponent in range(15))
    assert variants_of({round(1.05**exponent) for exponent in range(199)}) == warmed
