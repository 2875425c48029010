"""The Grafana dashboard's layout, and what its queries give in Prometheus."""

import json
import shutil
import subprocess
from itertools import product

import pytest

from tests.support.server import ROOT

PANELS = json.loads((ROOT / "configs/grafana-dashboard.json").read_text())["panels"]
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which comes with Prometheus")


def queries(panel):
    return [
        target["expr"].replace("$job", "glm").replace("$__rate_interval", "4m").replace("$__range", "5m")
        for target in panel.get("targets", [])
    ]


def assert_results(tmp_path, series, expected):
    """Two ingresses each give `series`, a sample a minute. `expected` has each query's values by their labels."""
    inputs = [
        {"series": f'glm_ray_{name}{{job="glm", instance="{instance}", {labels}}}', "values": values}
        for (name, labels, values), instance in product(series, "ab")
    ]
    checks = [
        {"expr": query, "eval_time": "9m", "exp_samples": [{"labels": key, "value": got[key]} for key in got]}
        for query, got in expected.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def first_query(title):
    return queries(next(panel for panel in PANELS if panel["title"].startswith(title)))[0]


def test_panels_are_described_and_do_not_overlap():
    assert all(panel.get("description") for panel in PANELS if panel["type"] != "row")
    assert len({panel["id"] for panel in PANELS}) == len(PANELS)
    cells = [
        cell
        for place in (panel["gridPos"] for panel in PANELS)
        for cell in product(range(place["x"], place["x"] + place["w"]), range(place["y"], place["y"] + place["h"]))
    ]
    assert len(set(cells)) == len(cells) and max(cells)[0] == 23


@needs_promtool
def test_every_query_parses_and_a_server_that_is_down_shows_as_unreachable(tmp_path):
    nothing = {query: {} for panel in PANELS for query in queries(panel)}
    assert_results(tmp_path, [], nothing | {first_query("State"): {"{}": -1}})


@needs_promtool
def test_the_first_screen_counts_ingresses_once_and_leaves_out_the_clients_mistakes(tmp_path):
    series = [
        ("ready", "", "1x9"),
        ("requests_total", "", "0+240x9"),
        ("cancelled_requests_total", "", "0+60x9"),
        ("refusals_total", 'cause="queue_full"', "0+120x9"),
        ("refusals_total", 'cause="key_limit"', "0+60x9"),
        ("kv_tokens_reserved", 'replica="x"', "30x9"),
        ("kv_tokens_reserved", 'replica="y"', "10x9"),
        ("kv_tokens_capacity", 'replica="x"', "120x9"),
        ("kv_tokens_capacity", 'replica="y"', "20x9"),
        ("key_requests_total", 'key_name="ci", outcome="completed"', "0+60x9"),
        ("key_requests_total", 'key_name="ci", outcome="failed"', "0+6x9"),
    ]
    expected = {
        "State": {"{}": 1},
        "Server errors": {"{}": 0.25},
        "KV reserved": {"{}": 0.5},
        "Requests and tokens by key": {'{key_name="ci"}': 300},
    }
    assert_results(tmp_path, series, {first_query(title): values for title, values in expected.items()})
