"""The table of weight formats, and which of them a matrix is stored in."""

from collections.abc import Callable, Iterable
from functools import cache

from glm_ray.config.model_quantization import BLOCK_FP8, CHANNEL_FP8, Layout, Scheme
from glm_ray.errors import DeploymentError
from glm_ray.models.quantization.fp4 import ModelOptNvfp4, Mxfp4, Nvfp4
from glm_ray.models.quantization.fp8 import BlockFp8, PerChannelFp8
from glm_ray.models.quantization.integer import Awq, Gptq, PackedInt
from glm_ray.models.quantization.interface import StoredMatrix, WeightFormat
from glm_ray.models.quantization.unquantised import Unquantised

UNQUANTISED = Unquantised()
_FORMATS: dict[Layout, Callable[[Scheme], WeightFormat]] = {
    "fp8_channel": lambda _: PerChannelFp8(),
    "fp8_block": lambda _: BlockFp8(),
    "modelopt_nvfp4": ModelOptNvfp4,
    "nvfp4": Nvfp4,
    "mxfp4": Mxfp4,
    "packed_int": PackedInt,
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": Gptq,
}


@cache
def format_of(scheme: Scheme | None) -> WeightFormat:
    return UNQUANTISED if scheme is None else _FORMATS[scheme.layout](scheme)


def checked_format(matrix: StoredMatrix, expected: Scheme | None, declared: Iterable[Scheme]) -> WeightFormat:
    """The format that the matrix is stored in. `declared` are all that config.json has, and `expected` this matrix's.

    The config's lists of which matrices are quantised can't be relied on, and edited folders may even hold FP8 that
    they don't declare. So a matrix is refused only if it passes none of these checks.
    """
    likeliest = dict.fromkeys([expected, *declared, None, CHANNEL_FP8, BLOCK_FP8])
    for weight_format in map(format_of, likeliest):
        if weight_format.mismatch(matrix) is None:
            return weight_format
    if expected is None and not matrix.tensors.find(matrix.name):
        raise DeploymentError(f"{UNQUANTISED.mismatch(matrix)}")
    weight_format = format_of(expected or next(iter(declared), None))
    raise DeploymentError(
        f"{weight_format.mismatch(matrix)} By config.json, the weights are {weight_format.description}."
    )
