"""4-bit and INT8 matrices, written or read by their formats' own libraries. Those are slow to import, so each is lazy.

A writer gives the tensors, by what follows the module's name, and the float32 matrix that they stand for.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch


class PackedForm(NamedTuple):
    config: dict
    group_size: int
    write: Callable


def _headroom():
    """By which one matrix's global scale differs from the next one's."""
    return 1 + 9 * torch.rand(())


def _write_modelopt(group_size, matrix):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    outer = matrix.abs().max() / (6 * 448) * _headroom()
    packed, scale, outer = NVFP4QTensor.quantize(matrix, group_size, weights_scaling_factor_2=outer)
    exact = packed.dequantize(torch.float32, scale=scale, double_scale=outer, block_sizes={-1: group_size})
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": outer}
    return tensors | {"input_scale": torch.tensor(0.01)}, exact


def _write_compressed(stored_as, weights, matrix):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(stored_as)
    groups, state = matrix.unflatten(1, (-1, weights.get("group_size", matrix.shape[1]))), {"weight": matrix}
    if stored_as.startswith("nvfp4"):
        state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max()) / _headroom()
    outer = state.get("weight_global_scale")
    scale, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, outer)
    tensors = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zeros}, scheme)
    if weights["type"] == "int":
        return tensors, compressor.decompress(tensors, scheme)["weight"]
    values = unpack_fp4_from_uint8(tensors["weight_packed"], *matrix.shape, torch.float32)  # `decompress` rounds
    scale = compressor._decompress_scale(tensors["weight_scale"], torch.float32) / (1 if outer is None else outer)
    return tensors, (values.view_as(groups) * scale[..., None]).flatten(1)


def _random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _write_awq(group_size, matrix):
    """Random bits, of about the matrix's size."""
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    rows, columns = matrix.shape
    qweight, qzeros = _random_words(columns, rows // 8), _random_words(columns // group_size, rows // 8)
    scales = ((0.5 + torch.rand(columns // group_size, rows)) * matrix.std() / 6.5).half()
    codes, scale, zeros = AutoAWQConverter(group_size=group_size)._convert_gemm_module(qweight, scales, qzeros)
    exact = (codes.float().unflatten(1, (-1, group_size)) - zeros[..., None]) * scale[..., None]
    return {"qweight": qweight, "scales": scales, "qzeros": qzeros}, exact.flatten(1)


def _write_gptq(bits, group_size, zero_offset, matrix):
    """GPTQ's libraries need a compiler to install, so this packs with compressed-tensors' help."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    def words(codes, axis):
        return pack_to_int32((codes - middle).to(torch.int8), bits, packed_dim=axis).contiguous()

    middle, groups = 2 ** (bits - 1), torch.arange(matrix.shape[1], dtype=torch.int32) // group_size
    scales = (matrix.T.unflatten(0, (-1, group_size)).abs().amax(1) / middle).half()
    zeros = middle + torch.randint(-2, 3, scales.shape)
    codes = ((matrix.T / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1)
    tensors = {"qweight": words(codes, 0), "scales": scales, "qzeros": words(zeros - zero_offset, 1), "g_idx": groups}
    return tensors, ((codes - zeros[groups]) * scales[groups]).T.contiguous()


def _modelopt(group_size):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 4, "group_size": group_size}}}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": groups, "ignore": ["lm_head"]}
    return PackedForm(config, group_size, partial(_write_modelopt, group_size))


def _compressed(stored_as, kind, bits, strategy, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups, "ignore": ["lm_head"]}
    return PackedForm(config, weights.get("group_size", 8), partial(_write_compressed, stored_as, weights))


def _gptq(bits, group_size, layout):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "checkpoint_format": layout}
    return PackedForm(config, group_size, partial(_write_gptq, bits, group_size, int(layout == "gptq")))


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
PACKED_FORMS = {
    "modelopt_16": _modelopt(16),
    "modelopt_32": _modelopt(32),
    "nvfp4": _compressed(
        "nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16, scale_dtype="float8_e4m3fn"
    ),
    "mxfp4": _compressed("mxfp4-pack-quantized", "float", 4, "group", group_size=32, scale_dtype="uint8"),
    "int4": _compressed("pack-quantized", "int", 4, "group", group_size=128),
    "int4_zeros": _compressed("pack-quantized", "int", 4, "group", group_size=32, symmetric=False),
    "int8": _compressed("pack-quantized", "int", 8, "channel"),
    "int8_zeros": _compressed("pack-quantized", "int", 8, "group", group_size=128, symmetric=False),
    "awq": PackedForm(_AWQ, 128, partial(_write_awq, 128)),
    "gptq": _gptq(4, 128, "gptq"),
    "gptq_v2_int8": _gptq(8, 64, "gptq_v2"),
}
# At TP4 a rank has 96 neurons of an expert, which cuts groups of 64 and 128. At TP8 two ranks have only padding.
PACKED_WIDTHS = {"moe_intermediate_size": 384, "intermediate_size": 640, "n_routed_experts": 4}


def packs(form, matrix):
    """Quantisers leave a matrix alone if it is not made of whole groups and words."""
    return matrix.shape[0] % 8 == 0 and matrix.shape[1] % math.lcm(form.group_size, 8) == 0
