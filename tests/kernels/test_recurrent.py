"""KDA, the sliding windows and mHC against the reference."""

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
from glm_ray.models.layers.recurrent import plan_runs
from glm_ray.tools.doctor.operands import DEVICE, RandomStep, normal
from tests.support.kernels import assert_near, copy, real, repeatable

F32 = torch.float32
# Checkpoints after a decode, at a chunk's first token and at its last, and two in one chunk.
MIXED = [(1, 9), (1, 16), (2, 33), (32, 48), (71, 85)], [(1, 16), (2, 32), (3, 48), (4, 16), (4, 80)]


def kda_operands(step, heads, width, kind="normal"):
    """In `repeated` every key is alike and nothing fades; in `fading` all is forgotten as fast as it can be."""
    channels, bias = heads * width, {"normal": -4, "repeated": -30, "fading": 30}[kind]
    qkv, beta = normal(step.num_tokens, 3 * channels), normal(step.num_tokens, heads).sigmoid()
    if kind == "repeated":
        qkv[:, channels : 2 * channels], beta[:] = qkv[0, channels : 2 * channels].clone(), 0.99
    taps, rates = normal(4, 3 * channels, dtype=F32) / 2, normal(heads, dtype=F32).mul(0.3).exp()
    weights = KdaWeights(taps, 3 * normal(channels, dtype=F32) + bias, rates, -5.0)
    return qkv, normal(step.num_tokens, channels), beta, weights


def compare_kda(kernel, reference_operation, step, heads, width, kind, layout, tolerance):
    operands = kda_operands(step, heads, width, kind)
    matrices, windows = step.blocks(heads, width, width, dtype=F32) / 8, step.blocks(3, 3 * heads * width)

    def run(operation):
        states, out = copy(matrices), torch.ones_like(operands[1])
        operation(*operands, states, windows, layout, out)
        return out, states.flatten(0, 1)

    for actual, expected in zip(repeatable(run, kernel), run(reference_operation), strict=True):
        assert_near(actual, expected, tolerance)


@pytest.mark.parametrize(("tokens", "heads", "width"), [(3, 2, 16), (1, 1, 128), real(300, 16, 128)])
def test_kda_decode(tokens, heads, width):
    step = RandomStep([(1, 5)] * tokens + [(2, 2)])
    compare_kda(kda_decode, reference.kda_decode, step, heads, width, "normal", step.metadata.slots[:tokens], 4e-3)


@pytest.mark.parametrize("kind", ["normal", "repeated", "fading"])
@pytest.mark.parametrize(
    ("sequences", "saves", "heads", "width"),
    [(*MIXED, 2, 32), ([(40, 40)], [], 1, 128), real(*MIXED, 16, 128), real([(4099, 65536)], [(0, 65472)], 16, 128)],
)
@pytest.mark.usefixtures("tuned_and_portable")
def test_kda_chunks(sequences, saves, heads, width, kind):
    step = RandomStep(sequences, saves=saves)
    compare_kda(kda_chunks, reference.kda_chunks, step, heads, width, kind, plan_runs(step.host_metadata, DEVICE), 3e-2)


@pytest.mark.parametrize(("counts", "heads", "width"), [([5, 1, 3], 2, 16), real([1, 2, 3, 4] * 32, 16, 128)])
def test_a_verify_step_gives_what_decode_steps_do_and_keeps_only_the_counted_tokens(counts, heads, width):
    tokens_per_seq, counts = max(counts), torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    step = RandomStep([(tokens_per_seq, 9)] * len(counts))
    *inputs, weights = kda_operands(step, heads, width)
    state = step.blocks(heads, width, width, dtype=F32) / 8, step.blocks(3, 3 * heads * width)
    slots = step.metadata.slots[::tokens_per_seq].clone()

    stepped, kept, expected = list(map(copy, state)), list(map(copy, state)), torch.ones_like(inputs[1])
    for offset in range(tokens_per_seq):
        tokens, ending = [x[offset::tokens_per_seq] for x in inputs], slots[counts == offset + 1]
        reference.kda_decode(*tokens, weights, *stepped, slots, expected[offset::tokens_per_seq])
        stepped[1][slots] = torch.cat([stepped[1][slots, 1:], tokens[0][:, None]], 1)
        kept[0][ending], kept[1][ending] = stepped[0][ending], stepped[1][ending]

    for verify, keep in ((kda_verify, keep_windows), (reference.kda_verify, reference.keep_windows)):
        (matrices, windows), out = map(copy, state), torch.ones_like(expected)
        verify(*inputs, weights, matrices, windows, step.metadata.slots, tokens_per_seq, out, None)
        assert_near(out, expected, 4e-3)
        assert torch.equal(matrices, state[0])
        verify(*inputs, weights, matrices, windows, step.metadata.slots, tokens_per_seq, None, counts)
        keep(inputs[0], windows, step.metadata.slots, counts)
        assert_near(matrices.flatten(0, 1), kept[0].flatten(0, 1), 1e-4)
        assert torch.equal(windows, kept[1])


@pytest.mark.parametrize(("sequences", "saves"), [MIXED, ([(1, 3)] * 2, [])])
@pytest.mark.parametrize("width", [96, 600, real(6144)])
def test_slide_windows(sequences, saves, width):
    step = RandomStep(sequences, saves=saves)
    x, windows, runs = normal(step.num_tokens, width), step.blocks(3, width), plan_runs(step.host_metadata, DEVICE)
    expected = copy(windows)
    slide_windows(x, windows, step.metadata.slots, runs)
    reference.slide_windows(x, expected, step.metadata.slots, runs)
    assert torch.equal(windows, expected)


@pytest.mark.parametrize(("tokens", "heads", "width"), [(7, 3, 32), real(16384, 16, 128)])
def test_gated_norm(tokens, heads, width):
    arguments = (normal(tokens, heads * width), normal(tokens, heads * width), normal(width), 0.1)
    assert_near(repeatable(gated_norm, *arguments), reference.gated_norm(*arguments), 4e-3)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden", "group"),
    [
        *[(1, 64, None), (19, 640, 128), real(1, 4096, None), real(16384, 4096, 128)],
        *[real(1027, 4096, None), real(3001, 2048, 128)],
    ],
)
@pytest.mark.usefixtures("tuned_and_portable")
def test_mhc_mix(tokens, hidden, group, adds):
    streams, weight = normal(tokens, 4, hidden) * normal(tokens, 4, 1), normal(hidden)
    update, gates = (normal(tokens, hidden), normal(tokens, 20, dtype=F32)) if adds else (None, None)
    projection = normal(24, 4 * hidden) / hidden**0.5
    connection = MhcWeights(projection, normal(24, dtype=F32), normal(24, dtype=F32), 1e-3, 20)

    def run(operation):
        updated = streams.clone()
        plain, x, new_gates = operation(updated, update, gates, connection, weight, 0.1, group)
        return updated, plain, dequantise(*x), new_gates

    tolerances = (2e-3, 8e-3, 0.03, 4e-3)
    for actual, expected, tolerance in zip(repeatable(run, mhc_mix), run(reference.mhc_mix), tolerances, strict=True):
        assert_near(actual, expected, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [256, 4096])
@pytest.mark.usefixtures("tuned_and_portable")
def test_mhc_mix_gives_a_token_the_same_bits_in_any_row(hidden):
    """An overlapped pass gives it a rank's share of the tokens. Rounding to 16 bits hides all but a few faults."""
    tokens = 2**24 // hidden
    streams, update, gates = normal(tokens, 4, hidden), normal(tokens, hidden), normal(tokens, 20, dtype=F32)
    projection, weight = normal(24, 4 * hidden) / hidden**0.5, normal(hidden)
    connection = MhcWeights(projection, normal(24, dtype=F32), normal(24, dtype=F32), 1e-3, 20)

    def run(first):
        updated = streams[first:].clone()
        plain, _, new_gates = mhc_mix(updated, update[first:], gates[first:], connection, weight, 0.1, None)
        return updated, plain, new_gates

    whole = run(0)
    for first in (1, 8, tokens // 2 + 3):
        assert all(torch.equal(part, of_all[first:]) for part, of_all in zip(run(first), whole, strict=True))
