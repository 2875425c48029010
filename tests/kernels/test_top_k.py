import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import Routing
from glm_ray.kernels.triton.top_k import grouped_top_k
from glm_ray.tools.doctor.operands import DEVICE, normal
from tests.support.kernels import real, repeatable


@pytest.mark.parametrize("tokens", [9, real(512), real(16384)])
@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (160, Routing(8, factor=2.5)),
        (288, Routing(8, renormalise=False)),
        (256, Routing(8, factor=2.5, adds_shared=True)),
        (4, Routing(2)),
        (12, Routing(3, scoring="softmax")),
        (64, Routing(4, scoring="softmax", renormalise=False, num_groups=4, kept_groups=2)),
        (160, Routing(8, num_groups=8, kept_groups=4)),
    ],
)
def test_matches_the_reference(tokens, experts, routing):
    logits, bias = normal(tokens, experts, dtype=torch.float32), normal(experts, dtype=torch.float32) * 0.1 - 0.9
    ids, weights = repeatable(grouped_top_k, logits, bias, routing)
    expected_ids, expected_weights = reference.grouped_top_k(logits, bias, routing)
    same = (ids == expected_ids).all(1)
    assert (~same).sum() <= tokens // 2000  # the two sigmoids differ in the last bit, which can decide a near-tie
    torch.testing.assert_close(weights[same], expected_weights[same], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("top_k", [grouped_top_k, reference.grouped_top_k])
def test_ties_go_to_the_lower_index(top_k):
    logits, bias = torch.zeros(1, 40, device=DEVICE), torch.zeros(40, device=DEVICE)
    logits[0, 33] = 1
    assert top_k(logits, bias, Routing(4))[0].tolist() == [[33, 0, 1, 2]]
    assert top_k(logits, bias, Routing(12, num_groups=4, kept_groups=2))[0].tolist() == [[33, *range(10), 30]]


def test_a_token_of_nans_still_names_real_experts():
    logits = torch.full((1, 160), torch.nan, device=DEVICE)
    ids, _ = grouped_top_k(logits, torch.zeros(160, device=DEVICE), Routing(8))
    assert len(set(ids[0].tolist()) & set(range(160))) == 8
