import ast
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest

from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import nvrtc
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import Launcher
from glm_ray.kernels.runtime.nvrtc import Kernel, compile_kernel
from tests.support.descriptors import undefined_descriptor_words
from tests.support.hopper import pretend_architecture, pretend_hopper
from tests.support.launches import launch_all, launch_gemms

ROOT = Path(__file__).parents[2]
CUDA_FOLDER = ROOT / "kernels" / "sm90"
TENSOR_MEMORY_COLUMNS = 512  # of sm_100 and sm_103. Kernels use none on other GPUs


def triton_kernels():
    """By name, with their syntax trees. They are read from the files, so that one that nothing imports is found too."""
    kernels = {}
    for path in (ROOT / "kernels").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and "Launcher" in map(ast.unparse, node.decorator_list):
                kernels[node.name] = node
    assert "_gemm" in kernels
    return kernels


def compile_for(capability, which):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), which]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, f"sm_{capability}: {result.stderr[-4000:]}"
    return json.loads(result.stdout)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("capabilities", "which"),
    [
        pytest.param([90, 120], "first", id="90+120-first"),
        *(pytest.param([each], "all", id=f"{each}-all", marks=pytest.mark.full) for each in ARCHITECTURES),
    ],
)
def test_every_triton_kernel_compiles_within_shared_and_tensor_memory(capabilities, which):
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(partial(compile_for, which=which), capabilities))
    for capability, compiled in zip(capabilities, results, strict=True):
        architecture = ARCHITECTURES[capability]
        unused = set() if architecture.has_fp8 else {"_quantise", "_widen_pages"}
        unused |= set() if architecture.tuned_kernels else {"_interleave"}
        assert {kernel["name"] for kernel in compiled} == set(triton_kernels()) - unused
        assert [kernel for kernel in compiled if kernel["shared_bytes"] > architecture.shared_memory_bytes] == []
        assert [kernel for kernel in compiled if kernel["tensor_columns"] > TENSOR_MEMORY_COLUMNS] == []
        assert [kernel for kernel in compiled if kernel["undefined_words"]] == []


def test_a_descriptor_from_an_unwritten_register_is_found():
    lines = ["MOV R3, 0x1", "IADD3 R4, P0, R3, R5, RZ", "STL [R1+0x8], R4", "LDL R6, [R1+0x8]", "R2UR UR6, R6"]
    lines += ["UMOV UR7, 0x40", "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24"]
    listing = "".join(f"/*0000*/ {line} ;\n" for line in lines)
    assert [undefined_descriptor_words(text) for text in (listing, listing.replace("R5", "R3"))] == [1, 0]


def test_every_triton_kernel_first_waits_for_the_one_before_it():
    for name, kernel in triton_kernels().items():
        body = "\n".join(map(ast.unparse, kernel.body))
        wait = re.search(r"\b(prefetch_and_)?pdl_wait\(", body)
        assert wait, name
        assert set(re.findall(r"(\w+)\(", body[: wait.start()])) <= {"program_id", "arange", "to", "pdl_release"}, name


def test_only_kernels_that_no_early_reader_follows_release_the_next():
    """The experts' second GEMMs read routes before they wait, and MLA reads keys. See docs/architecture.md."""
    releasing = {name for name, kernel in triton_kernels().items() if "pdl_release(" in ast.unparse(kernel)}
    releasing |= {path.stem for path in CUDA_FOLDER.glob("*.cu") if "pdl_release(" in path.read_text()}
    assert releasing == {"_add_rms_norm", "_quantise", "_combine", "_store_mla_cache", "_store_index_keys", "head_gemm"}


@pytest.fixture
def variants(monkeypatch):
    """Records launches in their order. A CUDA kernel goes by its name, and a Triton kernel by its launcher."""
    launched = []

    def record_triton(launcher, grid, tensors, constants, integers=(), warps=4, stages=3):
        launched.append((launcher, (constants, warps, stages)))

    def record_cuda(kernel, *_, **constants):
        launched.append((kernel.name, tuple(constants.items())))

    monkeypatch.setattr(Launcher, "__call__", record_triton)
    monkeypatch.setattr(Kernel, "__call__", record_cuda)
    return launched


@pytest.mark.parametrize(
    ("capability", "which"),
    [(90, "first"), (120, "first"), *(pytest.param(each, "all", marks=pytest.mark.full) for each in ARCHITECTURES)],
)
def test_every_cuda_kernel_compiles_with_its_sums_in_registers(variants, monkeypatch, capability, which):
    architecture = ARCHITECTURES[capability]
    pretend_hopper(monkeypatch)
    pretend_architecture(monkeypatch, architecture)
    launch_all()
    by_name = defaultdict(list)
    for kernel, constants in dict.fromkeys(variants):
        if isinstance(kernel, str):
            by_name[kernel].append(dict(constants))
    assert set(by_name) == architecture.tuned_kernels | {"packed_skinny"}
    assert capability != 90 or set(by_name) == {path.stem for path in CUDA_FOLDER.glob("*.cu")}
    for name, all_constants in by_name.items():
        for constants in all_constants if which == "all" else all_constants[:1]:
            report = nvrtc.cached_kernel(name, constants, architecture.nvrtc_target).report
            assert "serialized" not in report and int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 64, report


def test_a_cuda_kernel_that_does_not_compile_is_named_with_the_cause():
    with pytest.raises(DeploymentError, match=r'(?s)kernel pack: .*"THREADS" is undefined'):
        compile_kernel("pack", {}, "sm_90a")


def test_a_cuda_kernel_compiles_again_only_if_it_changed_or_its_entry_is_damaged(tmp_path, monkeypatch):
    folder, compiler = shutil.copytree(CUDA_FOLDER, tmp_path / "sources"), Mock(wraps=compile_kernel)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "_FOLDER", folder)
    monkeypatch.setattr(nvrtc, "compile_kernel", compiler)

    def pack(threads=64, target="sm_90a"):
        return nvrtc.cached_kernel("pack", {"THREADS": threads}, target)

    first = pack()
    assert pack() == first and compiler.call_count == 1
    assert pack(threads=128).machine_code != first.machine_code != pack(target="sm_120a").machine_code
    for name in ("pack.cu", "instructions.cuh"):
        (folder / name).write_text((folder / name).read_text() + "\n")
        pack()
    assert compiler.call_count == 5
    for entry in (tmp_path / "cache").glob("*/pack"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert pack().machine_code == pack().machine_code == first.machine_code
    assert compiler.call_count == 6


@pytest.mark.parametrize("on_hopper", [False, True])
@pytest.mark.parametrize("form", ["plain", "channel", "block", "nvfp4"])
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
