import json
import re

import pytest

from tests.support.commands import invoke
from tests.support.server import ROOT

STORED = ROOT / "tests/stored/bench-v1.json"


@pytest.fixture
def run(tmp_path):
    def save(name, figures, status="reconciled", **fields):
        saved = json.loads(STORED.read_text())
        saved["cells"] = [saved["cells"][0] | {"figures": figures, "status": status}]
        (tmp_path / name).write_text(json.dumps(saved | fields))
        return tmp_path / name

    return save


def row(result, name):
    return " ".join(re.search(rf"^\s+{name}\s(.*)$", result.stdout, re.MULTILINE)[1].split())


def test_each_change_comes_with_its_spread_and_can_be_plotted(run, tmp_path):
    first = run("a", {"ttft_ms": [10, 8, 12], "tokens_per_s": [100, 110, 90], "tpot_ms": [4, 5, 6], "once_ms": [1]})
    second = run("b", {"ttft_ms": [20, 18, 24], "tokens_per_s": [200, 220, 180], "tpot_ms": [5, 6, 7], "once_ms": [2]})
    result = invoke("bench", "compare", first, second, "--plot", tmp_path / "plot.png")
    assert row(result, "ttft_ms") == "10 (8 to 12) 20 (18 to 24) +100.0% (+50.0 to +200.0) worse"
    assert row(result, "tokens_per_s").endswith("better") and row(result, "tpot_ms").endswith("within the spread")
    assert row(result, "once_ms").endswith("no spread")
    assert result.exit_code == 0 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_figures_of_agents_under_cold_arrivals_each_have_their_direction(run):
    readings = {"warm_turns_per_s": "better", "computed_tokens_per_s": "better", "arrival_ttft_ms": "worse"}
    first, second = run("a", dict.fromkeys(readings, (1, 2))), run("b", dict.fromkeys(readings, (3, 4)))
    result = invoke("bench", "compare", first, second)
    assert {name: row(result, name).split()[-1] for name in readings} == readings


def test_an_unreconciled_cell_is_never_better(run):
    result = invoke("bench", "compare", run("a", {"x_ms": [9, 9]}), run("b", {"x_ms": [1, 1]}, "other traffic"))
    assert row(result, "x_ms").endswith("B: other traffic")


def test_a_figure_that_was_zero_is_shown_without_a_percentage(run):
    first, second = run("a", {"most_sessions": [0]}), run("b", {"most_sessions": [7]})
    assert row(invoke("bench", "compare", first, second), "most_sessions") == "0 7 A is zero"


def test_clients_that_differ_are_pointed_out(run):
    first, second = (run(name, {"x_ms": [1, 2]}) for name in "ab")
    assert "clients differ" not in invoke("bench", "compare", first, second).stdout
    saved = json.loads(second.read_text())
    saved["cells"][0]["parameters"]["processes"] = 4
    second.write_text(json.dumps(saved))
    assert row(invoke("bench", "compare", first, second), "client processes") == "1 4 the clients differ"


def test_a_file_that_cannot_be_compared_is_named(run, tmp_path):
    (tmp_path / "cut").write_text(STORED.read_text()[:300])
    for path, cause in [
        (tmp_path / "absent", "No such file"),
        ("~nosuchuser/run.json", "No such file"),
        (tmp_path / "cut", "not a whole file"),
        (ROOT / "tests/stored/rollout-v1.json", "not saved by `glm-ray bench`"),
        (run("newer", {}, version=2), "format version 2"),
        (run("other", {"x_ms": [1]}), "no measured cell in common"),
    ]:
        result = invoke("bench", "compare", STORED, path)
        assert result.exit_code == 1 and cause in result.stderr
