import pytest
import torch

from glm_ray.integers import cdiv
from glm_ray.kernels import reference
from glm_ray.kernels.triton.process_logits import process_logits
from glm_ray.tools.doctor.operands import DEVICE, normal
from tests.support.kernels import real


def tensor(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(("rows", "vocabulary"), [(5, 301), (4, 9000), real(64, 151552)])
def test_equals_the_reference(rows, vocabulary):
    logits = normal(rows, vocabulary + 3, dtype=torch.float32)[:, :vocabulary]
    sets = torch.randint(-(2**31), 2**31, (3, cdiv(vocabulary, 32)), dtype=torch.int32, device=DEVICE)
    choices = tensor([(rows - 1, 0, 1), (0, -1, 2), (2, 1, -1), (1, -1, -1)])
    arguments = logits, choices, tensor([1.3, 0.5, 2.0, 2.0], torch.float32), sets
    assert torch.equal(process_logits(*arguments), reference.process_logits(*arguments))


@pytest.mark.parametrize("operation", [process_logits, reference.process_logits])
def test_a_penalty_lowers_logits_of_either_sign_and_the_sign_bit_is_a_token(operation):
    logits = tensor([[4.0, -4.0, 4.0, 1.0] + [7.0] * 28], torch.float32)
    changed = operation(logits, tensor([(0, 0, 1)]), tensor([2.0], torch.float32), tensor([[0b111 - 2**31], [0b1011]]))
    assert changed.tolist() == [[2.0, -8.0, 4.0] + [-torch.inf] * 28 + [7.0]]
