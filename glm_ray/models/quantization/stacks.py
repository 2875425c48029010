"""Matrices stacked on a first axis, as experts are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from glm_ray.kernels.interface import Weight
from glm_ray.models.quantization.formats import UNQUANTISED
from glm_ray.models.quantization.interface import Matrix


def _tensors(matrix: Matrix) -> dict[str, Tensor]:
    return {field: value for field, value in vars(matrix.weight).items() if isinstance(value, Tensor)}


def _with_each_tensor(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    changed: dict[str, Any] = {field: change(tensor) for field, tensor in _tensors(matrix).items()}
    return Matrix(matrix.format, replace(matrix.weight, **changed))


def stack_of_one(matrix: Matrix) -> Matrix:
    return _with_each_tensor(matrix, lambda tensor: tensor[None])


def member(stack: Matrix, index: int) -> Matrix:
    return _with_each_tensor(stack, lambda tensor: tensor[index])


def empty_like(stack: Matrix, count: int) -> Matrix:
    return _with_each_tensor(stack, lambda tensor: tensor.new_empty((count, *tensor.shape[1:])))


def dequantise(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Of one matrix, or of a stack."""
    values = matrix.weight.values
    if values.ndim == 2:
        return matrix.format.dequantise(matrix.weight, dtype)
    return torch.stack([dequantise(member(matrix, index), dtype) for index in range(len(values))])


def concatenate(matrices: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """Their rows, one after another. One GEMM can't mix formats, so a mixture is dequantised to `dtype`."""
    matrices = _in_one_format(matrices, dtype)
    return Matrix(matrices[0].format, matrices[0].format.concatenate([matrix.weight for matrix in matrices]))


def _in_one_format(matrices: Sequence[Matrix], dtype: torch.dtype) -> Sequence[Matrix]:
    if all(matrix.format is matrices[0].format for matrix in matrices):
        return matrices
    return [Matrix(UNQUANTISED, Weight(dequantise(matrix, dtype))) for matrix in matrices]


class GrowingStack:
    """Takes a few matrices at a time into their final memory, so that the device never holds all of them twice."""

    def __init__(self, like: Matrix, count: int) -> None:
        self._stack, self._count = empty_like(like, count), 0
        self._unlike: dict[int, Matrix] = {}  # those in another format, or with scales of another dtype

    def extend(self, stack: Matrix) -> None:
        start, self._count = self._count, self._count + len(stack.weight.values)
        if _layout(stack) != _layout(self._stack):
            self._unlike |= {index: member(stack, index - start) for index in range(start, self._count)}
            return
        for target, tensor in zip(_tensors(self._stack).values(), _tensors(stack).values(), strict=True):
            target[start : self._count] = tensor

    def finish(self, dtype: torch.dtype) -> Matrix:
        """A mixture of formats is dequantised to `dtype`."""
        if not self._unlike:
            return self._stack
        members = [self._unlike.get(index) or member(self._stack, index) for index in range(self._count)]
        first, *_ = alike = _in_one_format(members, dtype)
        stacked: dict[str, Any] = {
            field: torch.stack([_tensors(matrix)[field] for matrix in alike]) for field in _tensors(first)
        }
        return Matrix(first.format, replace(first.weight, **stacked))


def _layout(stack: Matrix) -> object:
    return stack.format, [(field, tensor.dtype, tensor.shape[1:]) for field, tensor in _tensors(stack).items()]
