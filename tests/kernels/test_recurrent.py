"""KDA, the sliding windows and the residual streams against their twins."""

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import KdaWeights, MhcWeights
from glm_ray.kernels.reference.quantise import dequantise
from glm_ray.kernels.triton.kda import gated_norm, kda_decode
from glm_ray.kernels.triton.kda_chunks import kda_chunks
from glm_ray.kernels.triton.kda_verify import kda_verify
from glm_ray.kernels.triton.mhc import mhc_mix
from glm_ray.kernels.triton.windows import keep_windows, slide_windows
from glm_ray.models.layers.recurrent import lay_out
from glm_ray.tools.doctor.operands import DEVICE, Layout, normal
from tests.support.kernels import assert_near, copy, real, repeatable

F32 = torch.float32
# Checkpoints after a single row, at a chunk's first row and at its last, and two in one chunk.
MIXED = [(1, 9), (1, 16), (2, 33), (32, 48), (71, 85)], [(1, 16), (2, 32), (3, 48), (4, 16), (4, 80)]


def delta_operands(step, heads, width, kind="normal"):
    """In `repeated` every key is alike and nothing fades; in `fading` all is forgotten as fast as it can be."""
    channels, bias = heads * width, {"normal": -4, "repeated": -30, "fading": 30}[kind]
    qkv, beta = normal(step.rows, 3 * channels), normal(step.rows, heads).sigmoid()
    if kind == "repeated":
        qkv[:, channels : 2 * channels], beta[:] = qkv[0, channels : 2 * channels].clone(), 0.99
    taps, rates = normal(4, 3 * channels, dtype=F32) / 2, normal(heads, dtype=F32).mul(0.3).exp()
    weights = KdaWeights(taps, 3 * normal(channels, dtype=F32) + bias, rates, -5.0)
    return qkv, normal(step.rows, channels), beta, weights


def compare_delta(kernel, twin, step, heads, width, kind, layout, tolerance):
    operands = delta_operands(step, heads, width, kind)
    matrices, windows = step.blocks(heads, width, width, dtype=F32) / 8, step.blocks(3, 3 * heads * width)

    def run(operation):
        own, out = copy(matrices), torch.ones_like(operands[1])
        operation(*operands, own, windows, layout, out)
        return out, own.flatten(0, 1)

    for actual, expected in zip(repeatable(run, kernel), run(twin), strict=True):
        assert_near(actual, expected, tolerance)


@pytest.mark.parametrize(("rows", "heads", "width"), [(3, 2, 16), (1, 1, 128), real(300, 16, 128)])
def test_delta_step(rows, heads, width):
    step = Layout([(1, 5)] * rows + [(2, 2)])
    compare_delta(kda_decode, reference.kda_decode, step, heads, width, "normal", step.metadata.slots[:rows], 4e-3)


@pytest.mark.parametrize("kind", ["normal", "repeated", "fading"])
@pytest.mark.parametrize(
    ("sequences", "saves", "heads", "width"),
    [(*MIXED, 2, 32), ([(40, 40)], [], 1, 128), real(*MIXED, 16, 128), real([(4099, 65536)], [(0, 65472)], 16, 128)],
)
@pytest.mark.usefixtures("both_paths")
def test_delta_chunks(sequences, saves, heads, width, kind):
    step = Layout(sequences, saves=saves)
    compare_delta(kda_chunks, reference.kda_chunks, step, heads, width, kind, lay_out(step.host_metadata, DEVICE), 3e-2)


@pytest.mark.parametrize(("counts", "heads", "width"), [([5, 1, 3], 2, 16), real([1, 2, 3, 4] * 32, 16, 128)])
def test_a_trial_gives_what_single_steps_do_and_keeps_only_the_counted_rows(counts, heads, width):
    tokens_per_seq, counts = max(counts), torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    step = Layout([(tokens_per_seq, 9)] * len(counts))
    *inputs, weights = delta_operands(step, heads, width)
    state = step.blocks(heads, width, width, dtype=F32) / 8, step.blocks(3, 3 * heads * width)
    own = step.metadata.slots[::tokens_per_seq].clone()

    stepped, kept, expected = list(map(copy, state)), list(map(copy, state)), torch.ones_like(inputs[1])
    for offset in range(tokens_per_seq):
        rows, ending = [x[offset::tokens_per_seq] for x in inputs], own[counts == offset + 1]
        reference.kda_decode(*rows, weights, *stepped, own, expected[offset::tokens_per_seq])
        stepped[1][own] = torch.cat([stepped[1][own, 1:], rows[0][:, None]], 1)
        kept[0][ending], kept[1][ending] = stepped[0][ending], stepped[1][ending]

    for trial, keep in ((kda_verify, keep_windows), (reference.kda_verify, reference.keep_windows)):
        (matrices, windows), out = map(copy, state), torch.ones_like(expected)
        trial(*inputs, weights, matrices, windows, step.metadata.slots, tokens_per_seq, out, None)
        assert_near(out, expected, 4e-3)
        assert torch.equal(matrices, state[0])
        trial(*inputs, weights, matrices, windows, step.metadata.slots, tokens_per_seq, None, counts)
        keep(inputs[0], windows, step.metadata.slots, counts)
        assert_near(matrices.flatten(0, 1), kept[0].flatten(0, 1), 1e-4)
        assert torch.equal(windows, kept[1])


@pytest.mark.parametrize(("sequences", "saves"), [MIXED, ([(1, 3)] * 2, [])])
@pytest.mark.parametrize("width", [96, 600, real(6144)])
def test_slide_windows(sequences, saves, width):
    step = Layout(sequences, saves=saves)
    x, windows, runs = normal(step.rows, width), step.blocks(3, width), lay_out(step.host_metadata, DEVICE)
    expected = copy(windows)
    slide_windows(x, windows, step.metadata.slots, runs)
    reference.slide_windows(x, expected, step.metadata.slots, runs)
    assert torch.equal(windows, expected)


@pytest.mark.parametrize(("rows", "heads", "width"), [(7, 3, 32), real(16384, 16, 128)])
def test_gated_norm(rows, heads, width):
    arguments = (normal(rows, heads * width), normal(rows, heads * width), normal(width), 0.1)
    assert_near(repeatable(gated_norm, *arguments), reference.gated_norm(*arguments), 4e-3)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("rows", "hidden", "group"),
    [
        *[(1, 64, None), (19, 640, 128), real(1, 4096, None), real(16384, 4096, 128)],
        *[real(1027, 4096, None), real(3001, 2048, 128)],
    ],
)
@pytest.mark.usefixtures("both_paths")
def test_mix_streams(rows, hidden, group, adds):
    streams, weight = normal(rows, 4, hidden) * normal(rows, 4, 1), normal(hidden)
    update, gates = (normal(rows, hidden), normal(rows, 20, dtype=F32)) if adds else (None, None)
    projection = normal(24, 4 * hidden) / hidden**0.5
    connection = MhcWeights(projection, normal(24, dtype=F32), normal(24, dtype=F32), 1e-3, 20)

    def run(operation):
        own = streams.clone()
        plain, x, new_gates = operation(own, update, gates, connection, weight, 0.1, group)
        return own, plain, dequantise(*x), new_gates

    tolerances = (2e-3, 8e-3, 0.03, 4e-3)
    for actual, expected, tolerance in zip(repeatable(run, mhc_mix), run(reference.mhc_mix), tolerances, strict=True):
        assert_near(actual, expected, tolerance)
