"""A program that holds one fast path to the plain collectives, on a replica's real links. Each rank starts one.

Its argument is a `Check` in JSON. It leaves a file, which says that all agreed, or else what did not. It has a
process and a communicator of its own, so a crash or a hang costs the replica nothing but the wait.
"""

import os
import signal
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from typing import NoReturn

import msgspec
import torch
from torch import Tensor

from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS, ParallelLayout
from glm_ray.distributed import peer_all_reduce
from glm_ray.distributed.exchanges import ExchangeStream
from glm_ray.distributed.group import Group
from glm_ray.ipc.fast_path_check import Check
from glm_ray.worker.gpu_device import share_gpu_between_ranks

_ROUNDS = 4  # with nothing between them, as in a step, so that ranks can run ahead of each other


class _Disagreement(Exception):
    pass


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _Disagreement(otherwise)


def _small_integers(like: Tensor, num_tokens: int) -> list[Tensor]:
    """For each round. Their sums are exact in any dtype and any order."""
    return list(torch.randint(-15, 16, (_ROUNDS, num_tokens, len(like)), device=like.device).to(like.dtype))


def check_peer_all_reduce(plain: Group, like: Tensor) -> None:
    """`like` is one token's hidden state."""
    fast = replace(plain, peer_all_reduce=peer_all_reduce.PeerAllReduce(like.device, like.dtype))

    def sums(group: Group, parts: list[Tensor]) -> Tensor:
        return torch.stack([group.all_reduce(part.clone()) for part in parts])

    for num_tokens in (1, 3, 64, peer_all_reduce.MAX_BYTES // like.nbytes):
        parts = _small_integers(like, num_tokens)
        _require(torch.equal(sums(fast, parts), sums(plain, parts)), f"its sums of {num_tokens} tokens were wrong")
        rounded = sums(fast, [part.normal_() for part in parts])
        everyones = plain.all_gather(sums(fast, parts))
        _require(bool((everyones == rounded).all()), f"its sums of {num_tokens} tokens differed between ranks or runs")
        if like.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                replayed = sums(fast, parts)
            for part, new_part in zip(parts, _small_integers(like, num_tokens), strict=True):
                part.copy_(new_part)
            graph.replay()
            _require(torch.equal(replayed, sums(plain, parts)), f"a graph's sums of {num_tokens} tokens were wrong")


def check_overlap_all_reduce(group: Group, context_group: Group, like: Tensor) -> None:
    """Every collective that an overlapped pass issues, on the exchanges' stream and beside GEMMs.

    Each rank can draw what all the others send, and so knows each result without a collective.
    """
    exchanges, share_tokens = group.exchanges, MIN_OVERLAPPED_TOKENS // 2 // group.size
    assert exchanges is not None
    first_neighbour = group.rank - context_group.rank
    neighbours = slice(first_neighbour, first_neighbour + context_group.size)

    def sent_by_all(seed: int) -> Tensor:
        """[senders, shares, tokens, hidden], in small integers."""
        random = torch.Generator(like.device).manual_seed(seed)
        shape = (group.size, group.size, share_tokens, len(like))
        return torch.randint(-15, 16, shape, generator=random, device=like.device, dtype=like.dtype)

    def exchange(part: Tensor) -> dict[str, Tensor]:
        own, rows = part[group.rank], part.flatten(0, 1).clone()
        gathered = exchanges.new_outputs([own, own], group.size)
        group.gather_shares([own, -own], gathered)
        group.gather_rows(rows)
        results = {"shares": torch.cat(gathered), "rows": rows}
        if context_group.joined:
            results |= {
                "contexts": context_group.all_gather(own),
                "queries": context_group.all_to_all(part[neighbours]),
            }
        return results | {"sums": group.reduce_scatter(part.flatten(0, 1))}

    def expected(sent: Tensor) -> dict[str, Tensor]:
        own_shares = sent.diagonal().movedim(-1, 0)
        return {
            "sums": sent[:, group.rank].sum(0),
            "shares": torch.cat([own_shares, -own_shares]).flatten(0, 1),
            "rows": own_shares.flatten(0, 1),
            "contexts": own_shares[neighbours],
            "queries": sent[neighbours, group.rank],
        }

    started = []
    for part in [sent_by_all(seed)[group.rank].clone() for seed in range(_ROUNDS)]:
        started.append(exchanges.start(partial(exchange, part)))
        torch.mm(part.flatten(0, 1), part.flatten(0, 1).T)
    for seed, exchanged in enumerate(started):
        right = expected(sent_by_all(seed))
        for name, actual in exchanged.wait().items():
            _require(torch.equal(actual, right[name]), f"its {name} were wrong")


def _run(check: Check) -> None:
    device, layout = torch.device("cpu"), ParallelLayout(check.tensor_parallel_size, check.context_parallel_size)
    if check.gpu_index is not None:
        torch.cuda.set_device(device := torch.device("cuda", check.gpu_index))
        if check.shares_gpu:
            share_gpu_between_ranks(check.rank)
    torch.manual_seed(check.rank)
    like = torch.empty(check.hidden_size, dtype=getattr(torch, check.dtype), device=device)
    group, context_group = (Group.from_layout(layout, name, check.rank) for name in ("tensor", "context"))
    if overlaps := check.fast_path == "overlap_all_reduce":
        group.exchanges = ExchangeStream(device)
    group.connect(check.rendezvous_path, device, check.timeout_s)
    group.join()
    if overlaps:
        context_group.connect_within(group, check.timeout_s)
        context_group.join()
        check_overlap_all_reduce(group, context_group, like)
    else:
        check_peer_all_reduce(group, like)


def _end_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(1)


def main() -> NoReturn:
    check = msgspec.json.decode(sys.argv[1], type=Check)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.alarm(2 * int(check.timeout_s + 1))  # for an orphan whose hang holds the interpreter's lock
    try:
        _run(check)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        check.cause_file.write_text(first_line or type(error).__name__)
        os._exit(1)
    check.passed_file.touch()
    # Until all have passed, another rank may still need this one's memory or its end of a link.
    everyones = [msgspec.structs.replace(check, rank=rank).passed_file for rank in range(check.tensor_parallel_size)]
    while not all(file.exists() for file in everyones):
        time.sleep(0.01)
    os._exit(0)  # NCCL can hang as the interpreter shuts down


if __name__ == "__main__":
    main()
