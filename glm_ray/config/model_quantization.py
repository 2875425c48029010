"""Which weight format a checkpoint's config declares for each matrix. models/quantization/ loads them. No torch."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from glm_ray.errors import DeploymentError

Json = dict[str, Any]
Layout = Literal["fp8_channel", "fp8_block", "modelopt_nvfp4", "nvfp4", "mxfp4", "packed_int", "awq", "gptq", "gptq_v2"]

SCALE_BLOCK = 128  # rows and columns
MODELOPT_FILE = "hf_quant_config.json"  # some of ModelOpt's builds declare their format only there
_GROUP_SIZES = (16, 32, 64, 128)
_LINEAR = r".*(?<!eh)(?<!weights)(_proj|_with_mqa|wq_b|\.wk)$"  # the modules that transformers makes `Linear`


class Scheme(NamedTuple):
    """How one matrix is stored."""

    layout: Layout
    bits: int
    group_size: int | None = None  # of the inputs that share a scale. None: all of a row's, or FP8's own blocks
    has_zero_points: bool = False


CHANNEL_FP8, BLOCK_FP8 = Scheme("fp8_channel", 8), Scheme("fp8_block", 8)


class Rule(NamedTuple):
    pattern: str  # a regular expression, which must match from the start of a module's name
    scheme: Scheme | None  # None: unquantised
    # A quantiser that works on transformers' model never sees the draft layer, so only a rule that names it counts.
    covers_draft_layer: bool = True


@dataclass(frozen=True)
class Quantisation:
    rules: tuple[Rule, ...] = ()  # the first that matches decides
    # Set if that is the only format. The family's official releases then say which matrices have it.
    fp8: Scheme | None = None

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(filter(None, [self.fp8, *(rule.scheme for rule in self.rules)])))

    def scheme_by_rules(self, name: str, is_in_draft_layer: bool) -> Scheme | None:
        module = _of_first_expert(name.removesuffix(".weight"))
        return _first_match(self.rules, module.replace(".language_model.", "."), is_in_draft_layer)


@lru_cache(4096)
def _first_match(rules: tuple[Rule, ...], module: str, is_in_draft_layer: bool) -> Scheme | None:
    """A config may name a module with the prefix that a vision tower gives it, or without."""
    if not re.match(_LINEAR, module):
        return None
    spellings = (module, module.replace("model.", "model.language_model.", 1))
    for pattern, scheme, covers_draft_layer in rules:
        if (covers_draft_layer or not is_in_draft_layer) and any(re.match(pattern, name) for name in spellings):
            return scheme
    return None


class _UnsupportedError(Exception):
    """Its message names what the config asks for."""


def declared_quantisation(section: Json, path: Path) -> Quantisation:
    """`section` is a `quantization_config`, which is empty for an unquantised checkpoint, from the file `path`."""
    if not section:
        return Quantisation()
    method = section.get("quant_method")
    try:
        if not isinstance(method, str) or method not in _READERS:
            raise _UnsupportedError(f"the quantisation {method!r}")
        quantisation = _READERS[method](section)
        for rule in quantisation.rules:
            re.compile(rule.pattern)
    except _UnsupportedError as error:
        raise DeploymentError(
            f"{path} asks for {error}, which glm-ray can't load. It loads bf16; FP8 (e4m3) per channel or in 128x128 "
            "blocks; NVFP4; MXFP4; and INT4 or INT8 from compressed-tensors, AWQ or GPTQ."
        ) from None
    except (AttributeError, TypeError, re.error) as error:
        raise DeploymentError(f"{path} has a {method!r} quantisation whose fields are malformed: {error}.") from None
    return quantisation


def _read_fp8(section: Json) -> Quantisation:
    found = section.get("fmt", "e4m3"), section.get("weight_block_size")
    if found != ("e4m3", [SCALE_BLOCK, SCALE_BLOCK]):
        raise _UnsupportedError(f"'fp8' in {found[0]} with weight_block_size {found[1]}")
    return Quantisation(fp8=BLOCK_FP8)


def _read_compressed_tensors(section: Json) -> Quantisation:
    if section.get("transform_config") or (section.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _UnsupportedError("'compressed-tensors' with a transform_config or a sparsity_config")
    groups = list((section.get("config_groups") or {}).values())
    if not groups:
        raise _UnsupportedError("'compressed-tensors' with no config_groups")
    schemes = [_compressed_tensors_scheme(group, group.get("format") or section.get("format")) for group in groups]
    if set(schemes) in ({CHANNEL_FP8}, {BLOCK_FP8}):
        return Quantisation(fp8=schemes[0])

    targets = [(group.get("targets") or ["Linear"], scheme) for group, scheme in zip(groups, schemes, strict=True)]
    rules = []
    for names, scheme in [(section.get("ignore") or (), None), *targets]:
        rules.append(Rule(_any_of(_module(name) + "$" for name in names if not name.startswith("re:")), scheme))
        patterns = (name.removeprefix("re:") for name in names if name.startswith("re:"))
        rules += (Rule(pattern, scheme, scheme is None or "layers" in pattern) for pattern in patterns)
    rules += (Rule("", scheme, covers_draft_layer=False) for names, scheme in targets if "Linear" in names)
    return Quantisation(tuple(rules))


def _compressed_tensors_scheme(group: Json, stored_as: str | None) -> Scheme:
    weights = group.get("weights") or {}
    kind, bits, strategy, size = (weights.get(key) for key in ("type", "num_bits", "strategy", "group_size"))
    strategy = strategy or {None: "tensor", -1: "channel"}.get(size, "group")  # as that library infers it
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _UnsupportedError(f"'compressed-tensors' with actorder: {weights['actorder']}")
    if (kind, bits) == ("float", 8):
        if strategy in ("channel", "tensor"):
            return CHANNEL_FP8
        if weights.get("block_structure") == [SCALE_BLOCK, SCALE_BLOCK]:
            return BLOCK_FP8
    if (kind, bits) == ("float", 4):
        if strategy == "tensor_group" and stored_as in (None, "nvfp4-pack-quantized"):
            return Scheme("nvfp4", 4, _group_size(size))
        if strategy == "group" and stored_as in (None, "mxfp4-pack-quantized"):
            return Scheme("mxfp4", 4, _group_size(size))
    if kind == "int" and bits in (4, 8) and strategy in ("group", "channel") and stored_as in (None, "pack-quantized"):
        size = _group_size(size) if strategy == "group" else None
        return Scheme("packed_int", bits, size, has_zero_points=not weights.get("symmetric", True))
    raise _UnsupportedError(f"'compressed-tensors' with {bits}-bit {kind} weights by {strategy}, stored as {stored_as}")


def _read_modelopt(section: Json) -> Quantisation:
    for transform in ("pre_quant_scale", "rotate", "learned_rotation"):
        if section.get(transform):
            raise _UnsupportedError(f"'modelopt' with {transform}")
    ignored = section.get("ignore") or section.get("exclude_modules") or ()
    rules = [Rule(_any_of(fnmatch.translate(glob + end) for glob in ignored for end in ("", ".*")), None)]
    if not (layers := section.get("quantized_layers")):
        groups = (section.get("config_groups") or {}).values()
        sizes = [section.get("group_size"), *((group.get("weights") or {}).get("group_size") for group in groups)]
        scheme = _modelopt_scheme(section.get("quant_algo"), next(filter(None, sizes), None))
        return Quantisation((*rules, Rule("", scheme, covers_draft_layer=False)))
    modules: dict[Scheme, list[str]] = {}
    for name, layer in layers.items():
        scheme = _modelopt_scheme(layer.get("quant_algo"), layer.get("group_size"))
        modules.setdefault(scheme, []).append(_module(name) + r"(\.|$)")
    return Quantisation((*rules, *(Rule(_any_of(patterns), scheme) for scheme, patterns in modules.items())))


def _modelopt_scheme(algorithm: str | None, group_size: int | None) -> Scheme:
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return Scheme("modelopt_nvfp4", 4, _group_size(group_size or 16))
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return CHANNEL_FP8
    if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
        return BLOCK_FP8
    raise _UnsupportedError(f"'modelopt' with quant_algo {algorithm}")


def _read_awq(section: Json) -> Quantisation:
    bits, version = section.get("bits"), str(section.get("version", "gemm")).lower()
    if (bits, version, section.get("zero_point", True)) != (4, "gemm", True):
        raise _UnsupportedError(f"'awq' with bits: {bits}, version: {version}, zero_point: {section.get('zero_point')}")
    # `mlp.gate` means the router, and is also the start of `mlp.gate_proj`, which the quantiser then leaves too.
    ignored = _any_of(f".*{re.escape(part)}" for part in section.get("modules_to_not_convert") or ())
    scheme = Scheme("awq", 4, _group_size(section.get("group_size"), per_row=-1), has_zero_points=True)
    return Quantisation((Rule(ignored, None), Rule("", scheme)))


def _read_gptq(section: Json) -> Quantisation:
    rules = []
    for pattern, changes in (section.get("dynamic") or {}).items():
        scheme = None if pattern.startswith("-:") else _gptq_scheme(section | changes)
        rules.append(Rule(pattern.removeprefix("-:").removeprefix("+:"), scheme))
    return Quantisation((*rules, Rule("", _gptq_scheme(section))))


def _gptq_scheme(section: Json) -> Scheme:
    bits, layout = section.get("bits"), section.get("checkpoint_format") or section.get("format") or "gptq"
    size = _group_size(section.get("group_size"), per_row=-1)
    if section.get("desc_act") and size:
        raise _UnsupportedError("'gptq' with desc_act")
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2"):
        raise _UnsupportedError(f"'gptq' with {bits} bits, stored as {layout}")
    return Scheme("gptq" if layout == "gptq" else "gptq_v2", bits, size, has_zero_points=True)


def _group_size(size: Any, per_row: int | None = None) -> int | None:
    """`per_row` is the value by which the method asks for one scale in each row, if it has one."""
    if per_row is not None and size == per_row:
        return None
    if size not in _GROUP_SIZES:
        raise _UnsupportedError(f"a group_size of {size}, and not 16, 32, 64 or 128")
    return int(size)


def _of_first_expert(module: str) -> str:
    """Experts are stacked, so the first stands for all."""
    return re.sub(r"\.experts\.\d+", ".experts.0", module)


def _module(name: str) -> str:
    """A pattern for this name."""
    return re.escape(_of_first_expert(name))


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(f"(?:{pattern})" for pattern in dict.fromkeys(patterns)) or "(?!)"


_READERS: dict[str, Callable[[Json], Quantisation]] = {
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "modelopt": _read_modelopt,
    "modelopt_mixed": _read_modelopt,
    "awq": _read_awq,
    "gptq": _read_gptq,
}
