import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import SamplingTable
from glm_ray.kernels.triton.sample import sample
from glm_ray.tools.doctor.operands import DEVICE, normal
from tests.support.kernels import real, repeatable

# temperature, top_p, min_p, top_k
SETTINGS = [
    (0.0, 1.0, 0.0, 0),
    (1.0, 1.0, 0.0, 0),
    (0.7, 0.5, 0.0, 0),
    (2.0, 0.05, 0.0, 0),
    (1.5, 1.0, 0.2, 0),
    (3.0, 1.0, 0.0, 5),
    (3.0, 0.6, 0.01, 40),
    (1.0, 1e-30, 1.0, 1),
    (1.0, 1.0, 0.0, 2**31 - 1),
]


def arguments(logits, settings, positions=None):
    """Row i takes settings[i % len(settings)], whose seed has both sign bits set."""
    floats = torch.tensor([setting[:3] for setting in settings], device=logits.device)
    integers = [(setting[3], -1 - slot, -77) for slot, setting in enumerate(settings)]
    rows = torch.arange(len(logits), device=logits.device, dtype=torch.int32)
    table = SamplingTable(floats, torch.tensor(integers, device=logits.device, dtype=torch.int32))
    return logits, rows % len(settings), rows if positions is None else positions, table


@pytest.mark.parametrize(("rows", "vocabulary"), [(36, 301), (9, 9000), real(270, 151552)])
def test_draws_the_same_tokens_as_the_reference(rows, vocabulary):
    logits = (normal(rows, vocabulary + 3, dtype=torch.float32) * 2 - 9)[:, :vocabulary]
    actual = repeatable(sample, *arguments(logits, SETTINGS))
    expected = reference.sample(*arguments(logits, SETTINGS))
    assert actual.token_ids.tolist() == expected.token_ids.tolist()
    torch.testing.assert_close(actual.normalisers, expected.normalisers, atol=1e-4, rtol=0)


@pytest.mark.parametrize("draw", [sample, reference.sample])
def test_greedy_ties_go_to_the_lower_index(draw):
    logits = torch.zeros(1, 9000, device=DEVICE)
    logits[0, [8200, 700, 8892]] = 1
    assert draw(*arguments(logits, SETTINGS[:1])).token_ids.tolist() == [700]


def test_a_row_of_nans_ends_with_a_real_token():
    tokens = sample(*arguments(torch.full((len(SETTINGS), 301), torch.nan, device=DEVICE), SETTINGS)).token_ids
    assert tokens.min() >= 0 and tokens.max() < 301


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1.0, 1.0, 0.0, 0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        ((0.5, 1.0, 0.0, 0), [0.1**2, 0.4**2, 0.05**2, 0.3**2, 0.15**2]),
        ((1.0, 0.8, 0.0, 0), [0, 0.4, 0, 0.3, 0.15]),
        ((1.0, 1.0, 0.2, 0), [0.1, 0.4, 0, 0.3, 0.15]),
        ((1.0, 1.0, 0.0, 2), [0, 0.4, 0, 0.3, 0]),
        ((1.0, 0.8, 0.0, 3), [0, 0.4, 0, 0.3, 0]),  # top_p counts within the top 3: 0.7 / 0.85 is enough
    ],
)
def test_the_reference_draws_from_the_right_distribution(settings, weights):
    draws, logits = 2000, torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log()
    counts = reference.sample(*arguments(logits.expand(draws, 5), [settings])).token_ids.bincount(minlength=5)
    expected = torch.tensor(weights) / sum(weights) * draws
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()
