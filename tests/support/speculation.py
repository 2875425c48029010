"""Workers that speculate, in the test's own process."""

import torch

from glm_ray.config.settings import Settings
from glm_ray.replica.local import local_worker
from glm_ray.worker.cuda_graphs import Graphs, StagedGraphs
from tests.support.comparison import SMALL_SIZES


def worker_for(model, role="decode", **settings):
    fixed = {
        "model": str(model.folder),
        "tensor_parallel_size": 1,
        "speculative_tokens": 3,
        "adaptive_speculation": False,
    }
    return local_worker(Settings.parse(SMALL_SIZES | fixed | settings), role)


def ids(outputs):
    return [[token.token_id for token in tokens] for tokens in outputs]


def replay_by_running_again(monkeypatch):
    """A replay then runs the captured function, on the buffers that it was captured with."""

    def capture(stages, size, run, *_):
        stages._captured[size] = run

    def replay(graphs, size, live_tokens):
        graphs._live_tokens = live_tokens
        return graphs._captured[size]()

    monkeypatch.setattr(Graphs, "capture", lambda graphs, size, _, run: capture(graphs, size, run))
    monkeypatch.setattr(Graphs, "replay", replay)
    for name in ("graph_pool_handle", "Stream"):
        monkeypatch.setattr(torch.cuda, name, object)
    monkeypatch.setattr(StagedGraphs, "capture", capture)
    monkeypatch.setattr(StagedGraphs, "replay", lambda stages, size: stages._captured[size]())
