from tests.support.demo import QUESTIONS, assert_answers_like_the_source_model
from tests.support.deployment import Deployment


def test_the_demo_answers_like_its_source(tmp_path):
    with Deployment(
        tmp_path, {"model": "demo", "device": "cpu", "tensor_parallel_size": 1, "mode": "colocated"}
    ) as demo:
        assert_answers_like_the_source_model(demo, QUESTIONS[:1], max_tokens=8)
