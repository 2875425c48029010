"""The GPU architectures that the kernels are made for. To add one, add a line to `ARCHITECTURES`.

This module imports neither torch nor Triton, so that any command can read the table.
"""

from typing import Literal, NamedTuple

_KIB = 1024


class Architecture(NamedTuple):
    nvrtc_target: str  # machine code also runs on later minor versions, which an older NVRTC may not know
    shared_memory_bytes: int  # the most that one block may have
    has_fp8: bool = True
    # Which of triton/tiles.py's tables it takes: that for tensor cores that read shared memory, or only registers.
    tile_table: Literal["shared", "registers"] = "registers"
    # Programmatic dependent launch: a kernel starts while the one before it runs. It is on only where it has been run.
    uses_pdl: bool = False
    # The CUDA kernels that replace Triton ones, by the names of their files in sm90/.
    tuned_kernels: frozenset[str] = frozenset()


_SM90_KERNELS = frozenset(
    {
        "chunk_attention",
        "expanded_attention",
        "gemm",
        "head_gemm",
        "image_attention",
        "index_scores",
        "mhc_mix",
        "mla_attention",
        "mla_fp8",
        "pack",
        "packed_gemm",
        "partial_attention",
        "select_best",
        "skinny_down",
        "skinny_gemm",
        "solve_tiles",
        "top_k",
    }
)

# By compute capability, as 10 * major + minor.
ARCHITECTURES = {
    80: Architecture("sm_80", 163 * _KIB, has_fp8=False),
    89: Architecture("sm_89", 99 * _KIB),
    90: Architecture("sm_90a", 227 * _KIB, tile_table="shared", uses_pdl=True, tuned_kernels=_SM90_KERNELS),
    100: Architecture("sm_100", 227 * _KIB, tile_table="shared"),
    103: Architecture("sm_100", 227 * _KIB, tile_table="shared"),
    120: Architecture("sm_120", 99 * _KIB),
}
