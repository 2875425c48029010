"""Lowers power_budget_watts on a saturated server: python -m benchmarks.power [MODEL] [--plot FILE]

It starts a private Ray cluster with the model colocated on this machine's one GPU, and changes Admission's
`user_config` while the load runs. Watts come from its own reading of NVML's counter. The exit status is non-zero if
any 5 s mean that lies wholly after a change is more than 3% over the budget, or under 90% of it.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import pynvml

from benchmarks.cluster import PORT, private_cluster
from benchmarks.slices import SLICES, write_config
from glm_ray.config.settings import POWER_WINDOW_S

_BUDGETS_WATTS = (500, 400, 300)
_UNBOUNDED_S, _STAGE_S = 6, 15

SetBudget = Callable[[float | None], None]


class Clients(NamedTuple):
    """Each sends its next request as soon as it has its answer."""

    number: int
    prompt_tokens: int
    output_tokens: int


_CLIENTS = (Clients(48, 1024, 128), Clients(8, 8192, 16))


class EnergyReading(NamedTuple):
    at_s: float
    joules: float


class BudgetChange(NamedTuple):
    at_s: float
    watts: float


class Answer(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    estimated_joules: float


class StageEnd(NamedTuple):
    at_s: float
    status: dict[str, Any]


@dataclass
class Run:
    counter: list[EnergyReading] = field(default_factory=list)  # one for each time that NVML's counter had moved
    changes: list[BudgetChange] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    statuses: list[StageEnd] = field(default_factory=list)

    def means(self, start_s: float, stop_s: float, window_s: float) -> tuple[np.ndarray, np.ndarray]:
        """When each window ends, and its watts."""
        ends_s, counter = np.arange(start_s + window_s, stop_s, 0.05), np.array(self.counter).T
        return ends_s, (np.interp(ends_s, *counter) - np.interp(ends_s - window_s, *counter)) / window_s

    def rates(self, start_s: float, stop_s: float) -> np.ndarray:
        """Prompt tokens, output tokens and estimated joules a second, of the requests that ended in that time."""
        answers = np.array(self.answers)
        times_s, amounts = answers[:, 0], answers[:, 1:]
        return amounts[(start_s <= times_s) & (times_s < stop_s)].sum(0) / (stop_s - start_s)


@contextmanager
def serving(model: str) -> Iterator[SetBudget]:
    with tempfile.TemporaryDirectory() as scratch, private_cluster() as deploy:
        args = {"model": str(write_config(model, Path(scratch))), "load_format": "dummy", "prefix_cache": False}
        args |= {"tensor_parallel_size": 1, "mode": "colocated"}

        def set_budget(watts: float | None) -> None:
            deploy("glm_ray.app:build", args, [{"name": "Admission", "user_config": {"power_budget_watts": watts}}])

        set_budget(None)
        yield set_budget


async def _client(session: aiohttp.ClientSession, run: Run, prompt_tokens: int, output_tokens: int) -> None:
    prompt = random.choices(range(30000), k=prompt_tokens)
    body = json.dumps({"prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True})
    await asyncio.sleep(random.random())
    while True:
        async with session.post("/v1/completions", data=body) as response:
            usage = (answer := await response.json()).get("usage", {})
        if usage.get("completion_tokens") != output_tokens:
            raise RuntimeError(f"a request failed: {answer}")
        run.answers.append(Answer(time.monotonic(), prompt_tokens, output_tokens, usage.get("estimated_joules", 0)))


async def watch_counter(run: Run) -> None:
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)

    def read() -> EnergyReading:
        return EnergyReading(time.monotonic(), pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000)

    while True:
        reading = await asyncio.to_thread(read)
        if not run.counter or reading.joules != run.counter[-1].joules:
            run.counter.append(reading)
        await asyncio.sleep(0.01)


async def load(set_budget: SetBudget, run: Run) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{PORT}", connector=connector) as session,
        asyncio.TaskGroup() as group,
    ):
        while not (await session.get("/ready")).ok:
            await asyncio.sleep(0.2)
        tasks = [group.create_task(watch_counter(run))]
        for clients in _CLIENTS:
            for _ in range(clients.number):
                tasks.append(group.create_task(_client(session, run, clients.prompt_tokens, clients.output_tokens)))
        for watts in (None, *_BUDGETS_WATTS):
            if watts:
                run.changes.append(BudgetChange(time.monotonic(), watts))
                await asyncio.to_thread(set_budget, watts)
            await asyncio.sleep(_STAGE_S if watts else _UNBOUNDED_S)
            run.statuses.append(StageEnd(time.monotonic(), await (await session.get("/status")).json()))
        for task in tasks:
            task.cancel()


def report(run: Run) -> bool:
    print(
        "\n| budget, W | 5 s means, W | of the budget | prompt tokens/s | output tokens/s | estimated, W above idle |"
    )
    print("|---" * 6 + "|")
    passed = True
    for (start_s, budget), (stop_s, _) in zip(run.changes, run.statuses[1:], strict=True):
        _, watts = run.means(start_s, min(stop_s, run.counter[-1].at_s), POWER_WINDOW_S)
        low, high = watts.min(), watts.max()
        rates = " | ".join(f"{rate:,.0f}" for rate in run.rates(start_s + POWER_WINDOW_S, stop_s))
        print(f"| {budget} | {low:.0f} to {high:.0f} | {low / budget:.1%} to {high / budget:.1%} | {rates} |")
        passed &= 0.9 * budget <= low <= high <= 1.03 * budget
    return passed


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    start_s, stop_s = run.counter[0].at_s, run.counter[-1].at_s
    figure = Figure(figsize=(8, 5), layout="constrained")
    power, throughput = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    for window_s, colour in ((1.0, "lightsteelblue"), (POWER_WINDOW_S, "navy")):
        ends_s, watts = run.means(start_s, stop_s, window_s)
        power.plot(ends_s - start_s, watts, color=colour, label=f"mean of the last {window_s:g} s")
    times_s, budgets = np.array([*run.changes, (stop_s, run.changes[-1].watts)]).T
    power.step(times_s - start_s, budgets, "r--", where="post", label="power_budget_watts")
    ends_s = np.arange(start_s + 3, stop_s, 0.5)
    rates = np.array([run.rates(end_s - 3, end_s) for end_s in ends_s])
    throughput.plot(ends_s - start_s, rates[:, 0] / 10, label="prompt tokens / 10")
    throughput.plot(ends_s - start_s, rates[:, 1], label="output tokens")
    power.set(ylabel="board power, W", ylim=0)
    throughput.set(ylabel="per second, last 3 s", xlabel="seconds", ylim=0)
    power.legend(loc="lower left")
    throughput.legend(loc="upper right")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-4.6-rank", choices=SLICES)
    parser.add_argument("--plot", type=Path)
    arguments, run = parser.parse_args(), Run()
    with serving(arguments.model) as set_budget:
        asyncio.run(load(set_budget, run))
    passed = report(run)
    if arguments.plot:
        plot(run, arguments.plot)
    sys.exit(not passed)
