"""Experts are read many at a time, through small buffers, and come out as they would one by one."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from glm_ray.distributed.group import Share
from glm_ray.errors import DeploymentError
from glm_ray.models.loader import sources, staging, weights
from glm_ray.models.loader.reader import Checksum, TensorReader
from glm_ray.models.loader.sources import Safetensors, Shapes
from glm_ray.models.loader.weights import WeightLoader
from glm_ray.models.quantization.formats import format_of
from glm_ray.worker.allocations import META, Allocations
from tests.models.test_checkpoints import config_with
from tests.support.checkpoints import QUANTISATION_CONFIGS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EXPERTS, SHAPES = 7, {"gate": (384, 256), "up": (384, 256), "down": (256, 384)}
CUT, PADDED, ALL_PADDING = Share(96, 192, 96), Share(320, 384, 128), Share(384, 384, 64)


def name_of(expert, projection):
    return f"model.layers.1.mlp.experts.{expert}.{projection}_proj.weight"


def write_experts(folder, quantisation, unquantised=(), change=lambda tensors: None):
    """A file for each expert."""
    config = config_with(folder, quantization_config=QUANTISATION_CONFIGS.get(quantisation))
    for expert in range(EXPERTS):
        tensors = {}
        for projection, shape in SHAPES.items():
            name = name_of(expert, projection)
            scheme = None if (expert, projection) in unquantised else config.scheme_of(name)
            tensors |= format_of(scheme).quantise(name, torch.randn(shape) * torch.rand(shape[0], 1))
        change(tensors)
        save_file(tensors, folder / f"{expert}.safetensors")
    return config


def new_loader(folder, config, device="cpu", on_weight=id):
    device = torch.device(device)
    checksum = Checksum(device)
    reader = TensorReader(Safetensors(folder), device, torch.float32, on_weight, checksum)
    return WeightLoader(reader, config, quantises_activations=True), checksum.value


def load_expert(loader, expert, neurons=CUT):
    gate, up = (loader.matrix(name_of(expert, part), SHAPES[part], rows=neurons) for part in ("gate", "up"))
    return loader.concatenate([gate, up]), loader.matrix(name_of(expert, "down"), SHAPES["down"], columns=neurons)


def assert_stacked(stack, matrices):
    assert all(matrix.format is stack.format for matrix in matrices)
    for field, value in vars(stack.weight).items():
        each = [getattr(matrix.weight, field) for matrix in matrices]
        if torch.is_tensor(value):
            expected = torch.stack(each)
            assert value.is_contiguous() and (value.dtype, value.shape) == (expected.dtype, expected.shape)
            assert torch.equal(value.cpu().flatten().view(torch.uint8), expected.flatten().view(torch.uint8))
        else:
            assert set(each) == {value}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(weights, "_EXPERTS_AT_ONCE", 3)
    monkeypatch.setattr(staging, "_BUFFER_BYTES", 20_000)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantisation", [None, *QUANTISATION_CONFIGS])
def test_stacked_experts_and_their_checksum_are_those_of_one_by_one_on_the_cpu(tmp_path, quantisation, device):
    config = write_experts(tmp_path, quantisation)
    for neurons in (CUT, PADDED, ALL_PADDING):
        plain, expected_checksum = new_loader(tmp_path, config)
        expected = [load_expert(plain, expert, neurons) for expert in range(EXPERTS)]
        loader, checksum = new_loader(tmp_path, config, device)
        stacks = loader.stack_experts(EXPERTS, lambda expert: load_expert(loader, expert, neurons))  # noqa: B023
        for stack, matrices in zip(stacks, zip(*expected, strict=True), strict=True):
            assert_stacked(stack, matrices)
        assert checksum.item() == expected_checksum.item()


@pytest.mark.parametrize("quantisation", ["block", "nvfp4"])
@pytest.mark.parametrize("unquantised", [[(0, "up")], [(4, "gate"), (4, "up")], [(n, "up") for n in range(EXPERTS)]])
def test_experts_of_mixed_formats_are_dequantised_and_their_other_matrices_are_not(tmp_path, quantisation, unquantised):
    loader, _ = new_loader(tmp_path, write_experts(tmp_path, quantisation, unquantised))
    gate_up, down = loader.stack_experts(EXPERTS, lambda expert: load_expert(loader, expert))
    assert gate_up.format is format_of(None) and down.format is not format_of(None)
    for expert, values in enumerate(gate_up.weight.values):
        expected = [loader.dequantised(name_of(expert, part), SHAPES[part], CUT) for part in ("gate", "up")]
        assert torch.equal(values, torch.cat(expected))
    assert_stacked(down, [load_expert(loader, expert)[1] for expert in range(EXPERTS)])


def test_one_experts_scales_may_have_another_dtype(tmp_path):
    def widen(tensors):
        if (name := name_of(4, "down") + "_scale") in tensors:
            tensors[name] = tensors[name].float() * 1.001

    loader, _ = new_loader(tmp_path, write_experts(tmp_path, "int4", change=widen))
    _, down = loader.stack_experts(EXPERTS, lambda expert: load_expert(loader, expert))
    assert down.weight.scale.dtype == torch.float32
    assert_stacked(down, [load_expert(loader, expert)[1] for expert in range(EXPERTS)])


def test_a_layer_may_look_at_an_experts_weight_or_have_loaded_it_before(tmp_path):
    loader, _ = new_loader(tmp_path, write_experts(tmp_path, "block"))
    expected = [load_expert(loader, expert) for expert in range(EXPERTS)]

    def load(expert):
        matrices = expected[expert] if expert == 1 else load_expert(loader, expert)
        if expert == 4:
            assert matrices[0].can_stack_with(expected[0][0])
        return matrices

    for stack, matrices in zip(loader.stack_experts(EXPERTS, load), zip(*expected, strict=True), strict=True):
        assert_stacked(stack, matrices)


def test_each_batch_is_announced_and_then_copied_at_once(tmp_path, monkeypatch):
    """The announcement is where a rank reports its progress, and waits for power."""
    events, copy = [], staging.Staging.copy

    def record(self, arrays, target):
        events.append(len(arrays))
        copy(self, arrays, target)

    monkeypatch.setattr(staging.Staging, "copy", record)
    loader, _ = new_loader(tmp_path, write_experts(tmp_path, None), on_weight=events.append)
    loader.stack_experts(EXPERTS, lambda expert: load_expert(loader, expert))
    expected = []
    for batch in ([0, 1, 2], [3, 4, 5], [6]):
        expected += [name_of(expert, part) for expert in batch for part in SHAPES] + [len(batch)] * len(SHAPES)
    assert events == expected


def test_the_device_never_holds_all_experts_twice(tmp_path):
    config = config_with(tmp_path, quantization_config=QUANTISATION_CONFIGS["block"])
    source = SimpleNamespace(tensors_for=Shapes(config).tensors_for)  # one expert would stand for all of `Shapes`
    loader = WeightLoader(TensorReader(source, META, torch.bfloat16, id), config)
    with Allocations() as allocations:
        stacks = loader.stack_experts(60, lambda expert: load_expert(loader, expert, Share(0, 384, 384)))
    assert allocations.peak_bytes < 1.2 * sum(stack.weight.values.nbytes for stack in stacks)


@pytest.mark.parametrize("device", DEVICES)
def test_the_checksum_is_a_polynomial_of_each_tensors_weighted_words(monkeypatch, device):
    monkeypatch.setattr(Checksum, "_WORDS_AT_ONCE", 4)
    stacks = [torch.randint(256, (3, size), dtype=torch.uint8) for size in (72, 5, 32)]
    checksum, expected = Checksum(torch.device(device)), 0
    for _ in range(2):
        for stack in stacks:
            checksum.add(stack.to(device))
        checksum.end_batch()
        for data in (bytes(stack[index].tolist()) for index in range(3) for stack in stacks):
            words = [int.from_bytes(data[offset : offset + 8], "little") for offset in range(0, len(data), 8)]
            for first in range(0, len(words), 4):
                weighted = sum(word * (2 * place + 1) for place, word in enumerate(words[first : first + 4]))
                expected = expected * Checksum._MULTIPLIER + weighted
    assert checksum.value.item() % 2**64 == expected % 2**64


@pytest.mark.parametrize("device", DEVICES)
def test_arrays_of_any_shape_pass_through_buffers_that_are_reused(device):
    data = np.random.default_rng(0).integers(2**16, size=(6, 300, 200), dtype=np.uint16)
    arrays = [data, data[0, 0, 0, ...], data[:, 7:250, 30:131], data.reshape(-1), data.reshape(3, -1), data[1, :2]]
    expected = np.concatenate([array.reshape(-1) for array in arrays])
    copier = staging.Staging(torch.device(device))
    with torch.inference_mode():
        target = torch.empty(len(expected), dtype=torch.uint16, device=device)
        if device == "cuda":
            torch.cuda._sleep(10**8)  # the copies queue behind this, so each buffer is wanted before it has been sent
        copier.copy(arrays, target)
    assert np.array_equal(target.cpu().numpy(), expected)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 5000)])
def test_a_file_that_changes_before_its_turn_is_named(tmp_path, damage):
    loader, _ = new_loader(tmp_path, write_experts(tmp_path, "block"))
    damage(tmp_path / "5.safetensors")
    with pytest.raises(DeploymentError, match=r"5\.safetensors; it may have changed since loading began"):
        loader.stack_experts(EXPERTS, lambda expert: load_expert(loader, expert))


def test_only_a_few_files_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MAPPED_FILES", 2)
    loader, _ = new_loader(tmp_path, write_experts(tmp_path, "block"))
    loader.stack_experts(EXPERTS, lambda expert: load_expert(loader, expert))
    with os.scandir("/proc/self/fd") as descriptors:
        assert sum(os.readlink(entry.path).startswith(str(tmp_path)) for entry in descriptors) == 2
