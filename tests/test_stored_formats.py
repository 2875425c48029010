"""The files in stored/ are as releases wrote them. Never edit one: a new version adds a file."""

import json

import msgspec

from glm_ray.tools.bench.results import read_results
from glm_ray.tools.rollout.record import Record
from tests.support.server import ROOT

STORED = ROOT / "tests/stored"


def test_benchmark_results_open_whole():
    path = STORED / "bench-v1.json"
    assert msgspec.to_builtins(read_results(path)) == json.loads(path.read_text())


def test_a_rollout_record_has_the_fields_that_are_written_today():
    text = (STORED / "rollout-v1.json").read_text()
    assert msgspec.to_builtins(msgspec.json.decode(text, type=Record)) == json.loads(text)
