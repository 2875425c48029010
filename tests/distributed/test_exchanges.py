import weakref

import torch

from glm_ray.distributed.exchanges import ExchangeStream


def test_outputs_are_kept_until_the_wait_even_if_the_function_drops_them():
    """On a GPU, the compute stream would otherwise reuse their memory while the exchange still writes to it."""
    exchanges = ExchangeStream(torch.device("cpu"))
    outputs = []

    def exchange():
        outputs.append(weakref.ref(exchanges.new_outputs([torch.zeros(2)], num_ranks=2).pop()))

    first, second = exchanges.start(exchange), exchanges.start(exchange)
    assert [output() is not None for output in outputs] == [True, True]
    first.wait()
    assert [output() is not None for output in outputs] == [False, True]
    second.wait()
    assert outputs[1]() is None
