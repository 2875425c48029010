import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.triton import experts as launcher
from glm_ray.kernels.triton.experts import pack, routed_experts
from glm_ray.kernels.triton.packed import unpack
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, ON_GPU, normal, random_weight
from tests.support.kernels import FORMATS, assert_near, exhaustive, real, repeatable
from tests.support.paths import force

SMALL = (6, 2, 256, 128)  # experts, top_k, hidden, width
GLM_46_TP4 = (160, 8, 5120, 384)


def choose(spread, tokens, experts, top_k):
    """`overfull`: every token takes the same experts, and all others are empty. `repeated`: one expert, many times."""
    if spread == "repeated":
        return torch.ones(tokens, top_k, dtype=torch.int32, device=DEVICE)
    scores = torch.rand(tokens, experts, device=DEVICE)
    if spread == "overfull":
        scores[:, 1 : top_k + 1] += 1
    elif spread == "skewed":
        scores *= torch.linspace(0, 1, experts, device=DEVICE)
    return scores.topk(top_k).indices.int()


def assert_matches_the_reference(tokens, spread, shape, form, down_form=None):
    experts, top_k, hidden, width = shape
    gate_up = random_weight(form, experts, 2 * width, hidden)
    down = random_weight(down_form or form, experts, hidden, width)
    x = reference.quantise(normal(tokens, hidden), gate_up.input_group)
    routes = choose(spread, tokens, experts, top_k), torch.rand(tokens, top_k, device=DEVICE)
    limit = 1.5 if spread == "overfull" else None
    arguments = (x, *routes, gate_up, down, DTYPE, normal(tokens, hidden) * 0.3, limit)
    # In FP8, a last-bit difference after the first GEMM can move a value to the next of its 8 steps per octave.
    tolerance = 4e-2 if down.input_group else 1e-2 if down.scale is not None else 8e-3
    assert_near(repeatable(routed_experts, *arguments), reference.routed_experts(*arguments), tolerance)


@pytest.mark.parametrize("form", [*FORMATS, "nvfp4"])
@pytest.mark.parametrize(
    ("tokens", "spread", "shape"),
    [
        *[(1, "uniform", SMALL), (20, "overfull", SMALL), (50, "skewed", SMALL), exhaustive(300, "overfull", SMALL)],
        *(real(tokens, "uniform", GLM_46_TP4) for tokens in (1, 7, 64, 300, 1024)),
        *(real(16, spread, (64, 4, 2048, 1536)) for spread in ("skewed", "overfull")),
        real(5, "repeated", (9, 8, 1024, 2048)),
        real(3, "overfull", (288, 8, 4096, 512)),
        *(real(tokens, "overfull", GLM_46_TP4) for tokens in (100, 16384)),
        real(16384, "skewed", GLM_46_TP4),
    ],
)
@pytest.mark.usefixtures("every_path")
def test_matches_the_reference(tokens, spread, shape, form):
    assert_matches_the_reference(tokens, spread, shape, form)


@pytest.mark.parametrize("form", ["block_16", *map(exhaustive, ("mxfp4", "int4", "int4_zeros", "int8", "channel_16"))])
@pytest.mark.parametrize(
    ("tokens", "spread"), [(4, "repeated"), real(16, "skewed"), real(200, "skewed"), real(2000, "skewed")]
)
@pytest.mark.usefixtures("every_path")
def test_the_other_packed_forms(tokens, spread, form):
    assert_matches_the_reference(tokens, spread, (24, 3, 1024, 384) if ON_GPU else SMALL, form)


@pytest.mark.parametrize("tokens", [3, real(100), real(3000)])
@pytest.mark.parametrize(("form", "down_form"), [("nvfp4", "int8"), ("nvfp4", "block"), ("plain", "int4")])
def test_the_two_matrices_may_differ_in_form(tokens, form, down_form):
    assert_matches_the_reference(tokens, "skewed", SMALL, form, down_form)


@pytest.mark.parametrize("tokens", [real(1), real(40), real(300)])
def test_packed_experts_whose_width_fills_no_tile(tokens):
    """GLM-4.5-Air's at TP4."""
    assert_matches_the_reference(tokens, "uniform", (16, 8, 4096, 352), "int4_zeros")


def test_long_chunks_unpack_each_expert_once_and_a_few_at_a_time(monkeypatch):
    unpacked = []

    def record(weight, dtype, chosen):
        unpacked.append((matrices := unpack(weight, dtype, chosen)).values)
        return matrices

    force(monkeypatch, devices.architecture(DEVICE)._replace(tuned_kernels=frozenset()))
    monkeypatch.setattr(launcher, "unpack", record)
    monkeypatch.setattr(launcher, "_MAX_PACKED_TOKENS_PER_EXPERT", 16)
    assert_matches_the_reference(171, "uniform", (5, 3, 256, 128), "nvfp4")
    assert [len(matrices) for matrices in unpacked[:6]] == [2, 2, 1] * 2


@pytest.mark.parametrize("spread", ["uniform", "skewed", "overfull"])
@pytest.mark.parametrize(("tokens", "tile_rows"), [(1, 16), (7, 16), (64, 32), exhaustive(2500, 16), (2500, 128)])
@pytest.mark.usefixtures("every_path")
def test_tiles_cover_each_route_once(tokens, tile_rows, spread):
    expert_ids = choose(spread, tokens, 10, 3)
    routes, tiles, _ = pack(expert_ids, 10, tile_rows)
    assert sorted(routes.tolist()) == list(range(3 * tokens))
    covered = []
    for expert, first, stop in tiles.tolist():
        assert 0 <= stop - first <= tile_rows
        assert (expert_ids.flatten()[routes[first:stop]] == expert).all()
        covered += range(first, stop)
    assert covered == list(range(3 * tokens))
