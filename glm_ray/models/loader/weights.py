"""What a layer loads its weights with. Each call names a tensor, its whole shape, and this rank's share of it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from glm_ray.config.model_config import ModelConfig
from glm_ray.distributed.group import Share
from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import Weight
from glm_ray.log import logger
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Shapes
from glm_ray.models.loader.stored import Shape, StoredTensor
from glm_ray.models.quantization import stacks
from glm_ray.models.quantization.formats import UNQUANTISED, checked_format, format_of
from glm_ray.models.quantization.interface import Matrix, StoredBatch, StoredMatrix, WeightFormat

_EXPERTS_AT_ONCE = 16  # the device holds these a few times over while they are unpacked and concatenated


def whole(size: int, padded_size: int | None = None) -> Share:
    """All of an axis, which every rank holds."""
    return Share(0, size, padded_size or size)


class _Slice(NamedTuple):
    """This rank's share of one stored matrix, which has been checked."""

    format: WeightFormat
    matrix: StoredMatrix
    tensors: dict[str, StoredTensor]
    rows: Share
    columns: Share

    @property
    def likeness(self) -> Hashable:
        layouts = tuple((tensor.dtype, tensor.stored_shape) for tensor in self.tensors.values())
        return self.format, self.matrix.shape, layouts, self.rows, self.columns


class _Deferred(Matrix):
    """The rows of some slices, which wait to be read with other experts'. Asking for the weight reads them alone."""

    def __init__(self, slices: list[_Slice], read_alone: Callable[[list[_Slice]], Matrix]) -> None:
        self.format = slices[0].format if all(part.format is slices[0].format for part in slices) else UNQUANTISED
        self.slices, self._read_alone = slices, read_alone

    @cached_property
    def weight(self) -> Weight:  # type: ignore[override]
        return self._read_alone(self.slices).weight


def _unread(matrices: Sequence[Matrix]) -> list[list[_Slice]] | None:
    """Each one's slices, unless any has been read."""
    slices = [matrix.slices for matrix in matrices if isinstance(matrix, _Deferred) and "weight" not in vars(matrix)]
    return slices if len(slices) == len(matrices) else None


def _likeness(expert: Sequence[Matrix]) -> object:
    """Equal for experts that can be read together."""
    matrices = _unread(expert)
    return [[part.likeness for part in slices] for slices in matrices] if matrices else object()


class WeightLoader:
    def __init__(self, reader: TensorReader, config: ModelConfig, quantises_activations: bool = False) -> None:
        self._quantises_activations = quantises_activations
        self._reader, self._config, self._declared = reader, config, config.quantisation.schemes
        self._expected_formats = set(map(format_of, [None, *self._declared]))
        self.neuron_alignment = max(weight_format.neuron_alignment for weight_format in self._expected_formats)
        self._defers = False

    def vector(self, name: str, size: int, share: Share | None = None) -> Tensor:
        """A norm's weight or a bias, in the model's dtype."""
        return self.float32(name, (size,), share).to(self._reader.dtype)

    def float32(self, name: str, shape: Shape, rows: Share | None = None) -> Tensor:
        """A small tensor that no checkpoint quantises."""
        stored = self._stored(name, shape)
        if problem := UNQUANTISED.mismatch(stored):
            raise DeploymentError(problem)
        shares = [rows or whole(shape[0]), *map(whole, shape[1:])]
        [values] = self._reader.read_share([stored.tensors[name]], shares)
        self._reader.end_batch()
        return values.float()

    def matrix(self, name: str, shape: Shape, rows: Share | None = None, columns: Share | None = None) -> Matrix:
        """A matrix [out, in] that stays in its stored format."""
        stored = self._stored(name, shape)
        weight_format = checked_format(stored, self._config.scheme_of(name), self._declared)
        if weight_format not in self._expected_formats:
            self._expected_formats.add(weight_format)
            logger.warning(
                "Tensor %s is %s, though by config.json the weights are %s. It loads, but the memory plan goes by "
                "config.json.",
                name,
                weight_format.description,
                " and ".join(format_of(scheme).description for scheme in self._declared) or UNQUANTISED.description,
            )
        tensors = weight_format.find_tensors(stored)
        slices = [_Slice(weight_format, stored, tensors, rows or whole(shape[0]), columns or whole(shape[1]))]
        return _Deferred(slices, self._read_alone) if self._defers else self._read_alone(slices)

    def dequantised(self, name: str, shape: Shape, rows: Share | None = None, columns: Share | None = None) -> Tensor:
        """A matrix [out, in] in the model's dtype, whatever format it is stored in."""
        return stacks.dequantise(self.matrix(name, shape, rows, columns), self._reader.dtype)

    def concatenate(self, matrices: Sequence[Matrix]) -> Matrix:
        """The matrices' rows one after another, for one GEMM."""
        if unread := _unread(matrices):
            return _Deferred([part for slices in unread for part in slices], self._read_alone)
        return stacks.concatenate(matrices, self._reader.dtype)

    def stack_experts(self, count: int, load_expert: Callable[[int], Sequence[Matrix]]) -> list[Matrix]:
        """One matrix [experts, out, in] for each of an expert's matrices."""
        if isinstance(self._reader.source, Shapes):
            # Without values the experts are all alike, and a model has up to 20,000, so the first stands for all.
            return [stacks.empty_like(stacks.stack_of_one(matrix), count) for matrix in load_expert(0)]
        growing: list[stacks.GrowingStack] = []
        for first in range(0, count, _EXPERTS_AT_ONCE):
            with self._deferring():
                experts = [load_expert(expert) for expert in range(count)[first : first + _EXPERTS_AT_ONCE]]
            for _, alike in groupby(experts, _likeness):
                batch = self._read_experts(list(alike))
                growing = growing or [stacks.GrowingStack(matrices, count) for matrices in batch]
                for stack in growing:
                    stack.extend(batch.pop(0))
        return [stack.finish(self._reader.dtype) for stack in growing]

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        self._defers = True
        try:
            yield
        finally:
            self._defers = False

    def _stored(self, name: str, shape: Shape) -> StoredMatrix:
        return StoredMatrix(name, shape, self._reader.tensors_for(name, shape))

    def _read_experts(self, alike: list[Sequence[Matrix]]) -> list[Matrix]:
        """A stack for each of an expert's matrices."""
        unread = [slices for expert in alike if (slices := _unread(expert))]
        if not unread:
            [expert] = alike
            return [stacks.stack_of_one(matrix) for matrix in expert]
        batch = [self._read_stack(matrices) for matrices in zip(*unread, strict=True)]
        self._reader.end_batch()
        return batch

    def _read_alone(self, slices: list[_Slice]) -> Matrix:
        stack = self._read_stack([slices])
        self._reader.end_batch()
        return stacks.member(stack, 0)

    def _read_stack(self, matrices: Sequence[list[_Slice]]) -> Matrix:
        parts = [self._read_slices(alike) for alike in zip(*matrices, strict=True)]
        return parts[0] if len(parts) == 1 else stacks.concatenate(parts, self._reader.dtype)

    def _read_slices(self, alike: Sequence[_Slice]) -> Matrix:
        first = alike[0]
        tensors = {key: [part.tensors[key] for part in alike] for key in first.tensors}
        batch = StoredBatch(first.matrix.name, first.matrix.shape, tensors)
        weight = first.format.load(batch, first.rows, first.columns, self._reader)
        return Matrix(first.format, weight if self._quantises_activations else replace(weight, input_group=None))
