import json

import pytest

from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.tools.rollout.planning import fit
from tests.support.fake_cluster import FakeCluster
from tests.support.families import CONFIGS, on_disk
from tests.support.neighbour import NEIGHBOUR
from tests.support.rollouts import NEW, OLD, application, roll_out


@pytest.fixture(scope="package")
def model_folder(tmp_path_factory):
    """All that a rollout reads of a model. Its heads are as wide as the GPU kernels need."""
    folder = tmp_path_factory.mktemp("model")
    config = on_disk(CONFIGS["glm4_moe"] | {"head_dim": 64})
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer.stand_in(config["vocab_size"]).backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def skips_the_memory_plan(monkeypatch):
    """It is the one slow check. test_fit.py overrides this fixture."""
    monkeypatch.setattr(fit, "_check_memory", lambda *_, **__: None)


@pytest.fixture
def cluster(monkeypatch, tmp_path, model_folder, skips_the_memory_plan):
    """Serve is not running on it yet."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GLM_RAY_API_KEY", raising=False)
    cluster = FakeCluster()
    cluster.install(monkeypatch, model_folder)
    cluster.refs = {"main": OLD, "v1": OLD, "v2": NEW}
    return cluster


@pytest.fixture
def roll(cluster):
    """roll(the file's application, *options, when=, answer=, **the file's top level). No secret may ever show."""

    def run(written, *options, when=None, answer=None, **top_level):
        result = roll_out(cluster, {"applications": [written]} | top_level, *options, when=when, answer=answer)
        assert "secret" not in result.output + json.dumps(result.record)
        return result

    return run


@pytest.fixture
def replace(cluster, roll):
    """replace(what runs, the file's application, ...) as `roll`. OLD runs, and `main` has moved to NEW since."""

    def run(running, written, *options, **rest):
        cluster.refs["main"] = OLD
        if cluster.apps:
            cluster.serve_run(NEIGHBOUR)
        cluster.serve_run(running)
        cluster.refs["main"] = NEW
        return roll(written, *options, **rest)

    return run


@pytest.fixture
def serving(cluster):
    """The cluster, with `application()` at OLD under load, beside a neighbour. `main` has moved to NEW since."""
    cluster.serve_run(application(), NEIGHBOUR)
    cluster.refs["main"] = NEW
    cluster.start_clients()
    cluster.wait(1)
    return cluster
