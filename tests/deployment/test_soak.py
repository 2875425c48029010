"""Every feature at once, with cancels, kills and preemptions, for $SOAK_MINUTES."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from glm_ray.admission import ledger
from tests.support.client import events, wait_until
from tests.support.comparison import PAGE
from tests.support.deployment import Deployment, small
from tests.support.images import image_part, picture
from tests.support.packed import PACKED_WIDTHS

pytestmark = pytest.mark.full

MINUTES = float(os.environ.get("SOAK_MINUTES", "3"))
KEYS = {"one": "sk-first-secret", "two": "sk-second-secret"}
CLIENTS, SESSIONS, TURNS = 6, 10, 3
CANCELLED_SHARE, KILL_PERIOD_S = 0.2, 50
DIVIDED, STAGES = {"tensor_parallel_size": 2, "context_parallel_size": 2}, {"pipeline_parallel_size": 2}


def turns_of(session):
    """Each request continues the one before. Some have images, some are sampled, and some have a penalty."""
    choose, parts = random.Random(session), []
    for turn in range(TURNS):
        parts.append({"type": "text", "text": "".join(choose.choices("abcdefgh ", k=choose.randint(5, 40)))})
        if choose.random() < 0.4:
            parts.append(image_part(picture(112, 84, TURNS * session + turn)))
        body = {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": choose.randint(PAGE, 4 * PAGE)}
        body |= {"temperature": choose.choice([0, 0, 1.0]), "seed": session, "ignore_eos": True}
        yield body | {"presence_penalty": choose.choice([0, 0, 1.0]), "stream": True, "return_token_ids": True}


def ask(server, body, key="", cancel_after=None):
    """The tokens. With `cancel_after`, the client hangs up once it has so many."""
    token_ids = []
    with server.http.stream("POST", "/v1/chat/completions", json=body, headers={"x-api-key": key}) as response:
        assert response.status_code == 200, response.read()
        for chunk in events(response) if cancel_after != 0 else ():
            assert "error" not in chunk, chunk
            token_ids += chunk["choices"][0].get("token_ids") or []
            if cancel_after and len(token_ids) >= cancel_after:
                break
    return token_ids


def run_client(server, bodies, expected, until_s, seed):
    choose, outcomes = random.Random(seed), Counter()
    while time.monotonic() < until_s:
        index, key = choose.randrange(len(bodies)), choose.choice(list(KEYS.values()))
        cancel_after = choose.randrange(PAGE) if choose.random() < CANCELLED_SHARE else None
        found = ask(server, bodies[index], key, cancel_after)
        assert found == expected[index][: None if cancel_after is None else len(found)], index
        outcomes["finished" if cancel_after is None else "cancelled"] += 1
    return outcomes


def kill_now_and_then(server, until_s):
    """Each rank of each pool in turn. Returns how many it has killed."""
    kills = 0
    while time.monotonic() + KILL_PERIOD_S < until_s:
        time.sleep(KILL_PERIOD_S)
        [replica] = wait_until(partial(server.replicas, ("decode", "prefill")[kills % 2]), "a replica")
        os.kill(replica["shard_pids"][kills // 2 % len(replica["shard_pids"])], signal.SIGKILL)
        kills += 1
    return kills


def holdings():
    """What this process, which is the ingress, Admission and the replicas' owner, could leak."""
    process = psutil.Process()
    return {
        "processes": len(process.children(recursive=True)),
        "memory files": sum("memfd:" in str(link.resolve()) for link in Path("/proc/self/fd").iterdir()),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "MiB": process.memory_info().rss // 2**20,
    }


@pytest.mark.timeout(60 * MINUTES + 600)
@pytest.mark.parametrize(("prefill", "decode"), [(DIVIDED, STAGES), (STAGES, DIVIDED)], ids=["to", "from"])
def test_replies_equal_those_run_alone_and_nothing_leaks_to_or_from_stages(
    checkpoint, tmp_path, monkeypatch, prefill, decode
):
    model = checkpoint("int4_zeros", "glm5_next", tower=True, drafts=True, **PACKED_WIDTHS)
    bodies = [body for session in range(SESSIONS) for body in turns_of(session)]
    (tmp_path / "alone").mkdir()
    with Deployment(tmp_path / "alone", small(model, mode="colocated", prefix_cache=False)) as alone:
        expected = [ask(alone, body) for body in bodies]
    assert [len(tokens) for tokens in expected] == [body["max_tokens"] for body in bodies]

    monkeypatch.setattr(ledger, "RESERVED_OUTPUT_TOKENS", 1)  # so that streams outgrow the pool
    (keys := tmp_path / "keys").write_text("\n".join(f"{key} #: name={name}" for name, key in KEYS.items()))
    args = small(model, prefill=prefill, decode=decode, api_key_file=str(keys), host_cache_gib=0.02)
    args |= {"speculative_tokens": 2, "adaptive_speculation": False}
    args |= {"max_total_tokens": 24 * PAGE, "max_state_checkpoints": 8}
    with Deployment(tmp_path, args) as server, ThreadPoolExecutor(CLIENTS) as pool:
        server.http.headers["x-api-key"] = KEYS["one"]
        server.configure(max_queue_seconds=200)
        list(pool.map(lambda body: ask(server, body, KEYS["one"]), bodies[:CLIENTS]))
        before, until_s = holdings(), time.monotonic() + 60 * MINUTES
        clients = [pool.submit(run_client, server, bodies, expected, until_s, seed) for seed in range(CLIENTS)]
        kills = kill_now_and_then(server, until_s)
        outcomes = sum((client.result() for client in clients), Counter())
        server.recover()
        names = ("preemptions", "replays", "accepted_draft_tokens", "encoded_images", "kv_transferred_tokens")
        counts, after = {name: server.counter(name) for name in names}, holdings()
        counts["host_hit_tokens"] = sum(line["host_cached_tokens"] for line in server.request_lines())
        print(dict(outcomes), {"kills": kills}, counts, before, after)
        assert kills and all(counts.values()) and counts["preemptions"] >= 5 * MINUTES
        assert server.log.count("a shard failed") == kills and server.status()["queued"] == 0
        assert after["processes"] == before["processes"] and after["memory files"] == before["memory files"]
        assert after["MiB"] < before["MiB"] + 100
        # Clients' connections, and the threads that decode images, come and go.
        assert all(after[name] <= before[name] + 2 * CLIENTS for name in ("threads", "descriptors"))
