import gc

import pytest
import torch

from glm_ray.worker.cuda_graphs import Graphs, StagedGraphs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="graphs need a GPU")]


@pytest.mark.parametrize("is_staged", [False, True])
def test_graphs_that_became_garbage_do_not_spoil_a_capture(is_staged):
    x, others = torch.zeros(4, device="cuda"), [Graphs()]
    others[0].capture(4, 4, lambda: x + 1)
    gc.collect()

    def run():
        if torch.cuda.is_current_stream_capturing():
            garbage = [others.pop()]
            garbage.append(garbage)
            del garbage
            _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        return x + 2

    def stages():
        yield run()

    if is_staged:
        (graphs := StagedGraphs()).capture(4, stages, torch.cuda.graph_pool_handle(), torch.cuda.Stream())
    else:
        (graphs := Graphs()).capture(4, 4, run)
    out = next(graphs.replay(4)) if is_staged else graphs.replay(4, 4)
    assert out.tolist() == [2] * 4 and not others and gc.isenabled()
