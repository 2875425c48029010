"""The commands and their options. Each imports its own module, so that none waits for another's libraries."""

import asyncio
import io
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import TypeAdapter, ValidationError

from glm_ray.cli.flags import CommandWithSettings, as_flags, given_values, with_setting_flags
from glm_ray.cli.gpus import GPU_KINDS, Description
from glm_ray.config.sizes import Size
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
bench = typer.Typer(no_args_is_help=True)
app.add_typer(bench, name="bench")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


Config = Annotated[Path, typer.Argument(help="A Serve config, such as deploy.yaml.", metavar="CONFIG", parser=_path)]
ModelOrFile = Annotated[
    str | None,
    typer.Argument(help="demo, a Hugging Face id, a folder, or a Serve config.", metavar="MODEL|FILE.yaml"),
]
OnlyForServe = Annotated[str | None, typer.Option(hidden=True)]  # so that `plan` can replace `serve` in any line
Url = Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.", metavar="URL")]
Concurrency = Annotated[str, typer.Option(help="The numbers of streams at once.")]
PromptTokens = Annotated[int, typer.Option(min=1, help="The length of each prompt.")]
OutputTokens = Annotated[int, typer.Option(min=2, help="The forced length of each reply.")]
Rounds = Annotated[int, typer.Option(min=1, help="Measured rounds of each cell, after one to warm up.")]
Model = Annotated[str | None, typer.Option(help="The served model's name.", show_default="the first")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds that the server may be silent, or not ready.")]
Processes = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=256,
        help="The processes that share the streams.",
        show_default="one per 256 streams, up to half the cores",
    ),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="The JSON file.", show_default="a new one here", parser=_path)
]


@contextmanager
def _plain_errors(advises_flags: bool = False) -> Iterator[None]:
    try:
        yield
    except (CommandError, DeploymentError) as error:
        typer.echo(as_flags(str(error)) if advises_flags else error, err=True)
        raise typer.Exit(1) from None


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _ask(question: str) -> bool:
    try:
        return typer.confirm(question, default=False)
    except typer.Abort:  # Ctrl-C or Ctrl-D
        return False


def _counts(option: str, text: str) -> list[int]:
    matches = [re.fullmatch(r"([1-9]\d{0,8})(k?)", part, re.I) for part in re.split(r"[,\s]+", text.strip(", "))]
    if not all(matches):
        raise CommandError(f"{option} should be whole numbers above zero, such as 1,16,4K, not {text!r}.")
    return list(dict.fromkeys(int(match[1]) * (1024 if match[2] else 1) for match in matches if match))


def _count(option: str, text: str) -> int:
    with suppress(CommandError):
        if len(counts := _counts(option, text)) == 1:
            return counts[0]
    raise CommandError(f"{option} should be a whole number above zero, such as 500 or 4K, not {text!r}.")


def _context_tokens(text: str) -> int:
    """As the settings read a size, so that it agrees with the same text in --max-model-len."""
    with suppress(ValidationError):
        if tokens := TypeAdapter[int | None](Size).validate_python(text):
            return tokens
    raise CommandError(f"--context should be a whole number above zero, such as 100k, not {text!r}.")


def _milliseconds(option: str, seconds: float) -> int:
    if not math.isfinite(1000 * seconds):
        raise CommandError(f"{option} should be a number of seconds, such as 2, not {seconds}.")
    return round(1000 * seconds)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"glm-ray {VERSION}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the release, and exit.")] = False,
) -> None:
    """An inference server for GLM models, and its tools. Try `glm-ray serve demo`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale must not end a command


@app.command(cls=CommandWithSettings)
@with_setting_flags
def serve(
    source: ModelOrFile = None,
    host: Annotated[
        str | None, typer.Option(help="Where HTTP listens.", show_default="127.0.0.1, or 0.0.0.0 with an API key")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The HTTP port.", show_default="8000")] = None,
    address: Annotated[
        str | None, typer.Option(help="A running Ray cluster: HOST:PORT, or auto.", show_default="a private one")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The Serve application's name.", show_default="glm-ray")] = None,
    route_prefix: Annotated[str | None, typer.Option(help="The application's route.", show_default="/")] = None,
    drain_timeout: Annotated[float, typer.Option(min=0, help="Seconds for open requests after a signal.")] = 3600,
    log_file: Annotated[
        Path | None, typer.Option(help="The full log.", show_default="in ~/.local/state/glm-ray", parser=_path)
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the full log too.")] = False,
    **flags: str | None,
) -> None:
    """Serve a model until Ctrl-C or SIGTERM, and then let the open requests finish. Flags override a file.

    Given a model and no parallel size, pool's key, --mode or --address, it chooses the layout for this host.
    """
    from glm_ray.cli.serve import command
    from glm_ray.cli.source import config_file, read

    options = command.Options(_given(host=host, port=port), address, drain_timeout, log_file, verbose)
    with command.exiting_on_signals(), _plain_errors(advises_flags=config_file(source) is None):
        status = command.serve(read(source, given_values(flags), _given(name=name, route_prefix=route_prefix)), options)
    raise typer.Exit(status)


@app.command(cls=CommandWithSettings)
@with_setting_flags
def plan(
    source: ModelOrFile = None,
    gpu: Annotated[str | None, typer.Option(help=f"The kind of GPU: {', '.join(GPU_KINDS)}.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Or its memory, such as 141GiB or 81559MiB.")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=65536, help="How many there are in all.", show_default="one host's")
    ] = None,
    gpus_per_host: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="How many share a host.", show_default="8; 4 for GB200 and GB300"),
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(help="Each host's memory, such as 2TiB, for the sessions between turns.")
    ] = None,
    context: Annotated[
        str | None, typer.Option(help="Count the sessions of so many tokens: 100k is 100,000, and 100K is 102,400.")
    ] = None,
    write: Annotated[
        Path | None, typer.Option(help="Save the best layout as a Serve config.", metavar="FILE.yaml", parser=_path)
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let --write replace a file.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each application.")] = False,
    host: OnlyForServe = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, hidden=True)] = None,
    address: OnlyForServe = None,
    name: OnlyForServe = None,
    route_prefix: OnlyForServe = None,
    drain_timeout: OnlyForServe = None,
    log_file: OnlyForServe = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", hidden=True)] = False,
    **flags: str | None,
) -> None:
    """Say whether a model fits, and for how many sessions, from its config.json alone. Exits with 1 if it doesn't.

    Given a model and --gpus, --context or --write, it ranks the layouts and cache types that the flags leave open.

    A pool is planned for its accelerator_type, or else for --gpu or --gpu-memory, or else for this machine.
    The file may also be a RayService for KubeRay.
    """
    from glm_ray.cli.plan import Options, show_plans
    from glm_ray.cli.source import config_file, read

    with _plain_errors(advises_flags=config_file(source) is None):
        hardware = Description(gpu, gpu_memory, gpus, gpus_per_host, host_memory)
        context_tokens = None if context is None else _context_tokens(context)
        options = Options(hardware, context_tokens, as_json, write, overwrite, _given(host=host, port=port))
        application_keys = _given(name=name, route_prefix=route_prefix)
        show_plans(read(source, given_values(flags), application_keys, takes_ray_service=True), options)


@app.command()
def examples(
    folder: Annotated[Path, typer.Argument(help="Where to put them.", metavar="FOLDER", parser=_path)],
) -> None:
    """Copy deploy.yaml, the configs for real models and the Grafana dashboard into a folder. It replaces no file."""
    from glm_ray.cli.examples import copy_examples

    with _plain_errors():
        copy_examples(folder)


@app.command()
def doctor(
    device: Annotated[Literal["auto", "cuda", "cpu"], typer.Option(help="auto: the GPUs, if there are any.")] = "auto",
    timeout: Annotated[
        float | None,
        typer.Option(min=1, max=86400, help="Seconds that one check may take.", show_default="600; 120 with --cluster"),
    ] = None,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Check the nodes of a running Ray cluster, and the links between them.")
    ] = False,
    address: Annotated[str | None, typer.Option(help="That cluster.", show_default="RAY_ADDRESS, or auto")] = None,
) -> None:
    """Check this host's libraries, kernels, GPU links and power telemetry, or a cluster. Exits with 1 if one fails."""
    from glm_ray.cli.doctor import examine

    with _plain_errors():
        examine(device, timeout, cluster, address)


@app.command()
def status(
    url: Url = "http://127.0.0.1:8000",
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, with rates, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 2,
) -> None:
    """Show a deployment's metrics as tables."""
    from glm_ray.cli.status import show_status

    with _plain_errors(), suppress(KeyboardInterrupt):
        asyncio.run(show_status(url, interval if watch else None))


@bench.callback()
def benchmarks() -> None:
    """Measure glm-ray, vLLM or SGLang. Exits with 1 unless the server's counters agree with the client's usage.

    A server's API key goes in GLM_RAY_API_KEY. In the options here, K and k are both 1,024.
    """


@bench.command()
def frontier(
    url: Url,
    sizes: Annotated[str, typer.Option(help="The prompts' lengths.")] = "1K,2K,4K,8K,16K,32K,64K,128K",
    output_tokens: OutputTokens = 64,
    rounds: Rounds = 3,
    model: Model = None,
    timeout: Timeout = 600,
    output: Output = None,
) -> None:
    """Cold and warm time to first token, prefill rate and decode rate, by the length of the prompt."""
    from glm_ray.cli.bench import run
    from glm_ray.tools.bench.kinds import Frontier

    with _plain_errors():
        cells = [Frontier(size, output_tokens) for size in _counts("--sizes", sizes)]
        asyncio.run(run(url, cells, rounds, model, timeout, output))


@bench.command()
def decode(
    url: Url,
    concurrency: Concurrency = "1,4,16,64",
    prompt_tokens: PromptTokens = 128,
    output_tokens: OutputTokens = 256,
    rounds: Rounds = 3,
    model: Model = None,
    timeout: Timeout = 600,
    output: Output = None,
    processes: Processes = None,
) -> None:
    """Tokens per second of each stream, and of all, by the number of streams."""
    from glm_ray.cli.bench import run
    from glm_ray.tools.bench.kinds import Decode

    with _plain_errors():
        cells = [Decode(prompt_tokens, output_tokens, count) for count in _counts("--concurrency", concurrency)]
        asyncio.run(run(url, cells, rounds, model, timeout, output, processes))


@bench.command()
def burst(
    url: Url,
    requests: Annotated[int, typer.Option(min=1, help="How many are sent at once.")] = 1024,
    prompt_tokens: PromptTokens = 2,
    output_tokens: OutputTokens = 128,
    rounds: Rounds = 3,
    model: Model = None,
    timeout: Timeout = 600,
    output: Output = None,
    processes: Processes = None,
) -> None:
    """Throughput and latencies of many requests at once."""
    from glm_ray.cli.bench import run
    from glm_ray.tools.bench.kinds import Burst

    with _plain_errors():
        asyncio.run(
            run(url, [Burst(prompt_tokens, output_tokens, requests)], rounds, model, timeout, output, processes)
        )


@bench.command()
def mixed(
    url: Url,
    concurrency: Concurrency = "16",
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of each prompt that arrives.")] = 16384,
    output_tokens: OutputTokens = 512,
    rounds: Rounds = 3,
    model: Model = None,
    timeout: Timeout = 600,
    output: Output = None,
    processes: Processes = None,
) -> None:
    """The time between the tokens of running streams, while long prompts arrive one after another."""
    from glm_ray.cli.bench import run
    from glm_ray.tools.bench.kinds import Mixed

    with _plain_errors():
        cells = [Mixed(prompt_tokens, output_tokens, count) for count in _counts("--concurrency", concurrency)]
        asyncio.run(run(url, cells, rounds, model, timeout, output, processes))


@bench.command()
def agents(
    url: Url,
    session_tokens: Annotated[str, typer.Option(help="The length to which each session grows.")] = "64K",
    system_tokens: Annotated[str, typer.Option(help="The length of the prompt that all sessions share.")] = "4K",
    start_tokens: Annotated[
        str | None, typer.Option(help="The length of the first prompt.", show_default="five turns from the end")
    ] = None,
    turn_tokens: Annotated[str, typer.Option(help="What each later prompt adds after the previous reply.")] = "1K",
    output_tokens: OutputTokens = 200,
    think_time: Annotated[float, typer.Option(min=0, help="Mean seconds from a reply to the next turn.")] = 3,
    cold_every: Annotated[
        float | None,
        typer.Option(min=0.001, help="Seconds between cold prompts during the later turns.", show_default="none come"),
    ] = None,
    ttft_limit: Annotated[float, typer.Option(min=0.001, help="Seconds that P90 TTFT must stay under.")] = 2,
    sessions: Annotated[
        str | None, typer.Option(help="Measure these numbers of sessions, such as 8,32.", show_default="a sweep")
    ] = None,
    first_sessions: Annotated[int | None, typer.Option(min=1, help="Where the sweep starts.", show_default="4")] = None,
    max_sessions: Annotated[int | None, typer.Option(min=1, help="The most it tries.", show_default="1024")] = None,
    precision: Annotated[
        int | None, typer.Option(min=0, max=100, help="By how many percent its answer may be low.", show_default="10")
    ] = None,
    model: Model = None,
    timeout: Timeout = 600,
    output: Output = None,
    processes: Processes = None,
) -> None:
    """The most growing sessions with a good time to first token, and their latencies and hit rate."""
    from glm_ray.cli.bench import run_agents
    from glm_ray.tools.bench.sessions import SessionShape, default_start_tokens
    from glm_ray.tools.bench.sweep import Sweep

    with _plain_errors():
        lengths = {
            "system_tokens": _count("--system-tokens", system_tokens),
            "session_tokens": _count("--session-tokens", session_tokens),
            "turn_tokens": _count("--turn-tokens", turn_tokens),
            "output_tokens": output_tokens,
        }
        start = default_start_tokens(**lengths) if start_tokens is None else _count("--start-tokens", start_tokens)
        think_ms = _milliseconds("--think-time", think_time)
        cold_ms = None if cold_every is None else _milliseconds("--cold-every", cold_every)
        shape = SessionShape(**lengths, start_tokens=start, think_time_ms=think_ms, cold_every_ms=cold_ms)
        shape.check()
        sweep_options = _given(first=first_sessions, ceiling=max_sessions, precision_percent=precision)
        if sessions is not None and sweep_options:
            raise CommandError(
                "--sessions replaces the sweep: leave out --first-sessions, --max-sessions and --precision."
            )
        counts = Sweep(**sweep_options) if sessions is None else _counts("--sessions", sessions)
        if first_sessions and isinstance(counts, Sweep) and first_sessions > counts.ceiling:
            raise CommandError(f"--first-sessions must be at most --max-sessions ({counts.ceiling}).")
        limit_ms = _milliseconds("--ttft-limit", ttft_limit)
        asyncio.run(run_agents(url, shape, counts, limit_ms, model, timeout, output, processes))


@bench.command()
def compare(
    first: Annotated[Path, typer.Argument(help="A saved run.", metavar="A", parser=_path)],
    second: Annotated[Path, typer.Argument(help="Another, of the same kind.", metavar="B", parser=_path)],
    plot: Annotated[
        Path | None, typer.Option(help="Also draw it, into a .png, .svg or .pdf file.", parser=_path)
    ] = None,
) -> None:
    """The change in each figure from A to B, with its spread."""
    from glm_ray.cli.compare import compare

    with _plain_errors():
        compare(first, second, plot)


@app.command()
def rollout(
    config: Config,
    application: Annotated[str | None, typer.Option("--app", help="Which, if the config has several.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check everything, and change nothing.")] = False,
    neighbour: Annotated[list[str] | None, typer.Option(help="Another server's URL, to watch. Repeatable.")] = None,
    load_timeout: Annotated[float, typer.Option(min=1, help="Seconds until the candidate must be ready.")] = 3600,
    inference_timeout: Annotated[float, typer.Option(min=0.001, help="Seconds from there for the gates.")] = 300,
    drain_timeout: Annotated[
        float | None,
        typer.Option(min=0, help="Seconds for the old requests to end.", show_default="as long as they make progress"),
    ] = None,
    smoke_prompt: Annotated[str, typer.Option(help="The text that it must continue.")] = "The capital of France is",
    smoke_expect: Annotated[str | None, typer.Option(help="Text that its continuation must hold.")] = None,
    bench_concurrency: Annotated[
        int | None, typer.Option(min=1, help="Also gate on a decode cell with this many streams.")
    ] = None,
    bench_min_rate: Annotated[
        float | None, typer.Option(min=0, help="The total tokens per second that this cell must reach.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Load it anew, even if the config is the same.")] = False,
    stop_first: Annotated[bool, typer.Option("--stop-first", help="Have a gap, even with spare GPUs.")] = False,
    allow_key_removal: Annotated[
        bool, typer.Option("--allow-key-removal", help="Don't ask before removing API keys or opening the server.")
    ] = False,
    allow_two_budgets: Annotated[
        bool,
        typer.Option("--allow-two-budgets", help="Load side by side, though each version may draw power_budget_watts."),
    ] = False,
    address: Annotated[str | None, typer.Option(help="The Ray cluster.", show_default="RAY_ADDRESS, or auto")] = None,
    url: Annotated[str | None, typer.Option(help="Serve's HTTP root.", show_default="as Serve reports it")] = None,
    record: Output = None,
) -> None:
    """Change one Serve application behind a smoke test, and nothing else. A failure restores what ran before."""
    from glm_ray.tools.rollout.options import Options
    from glm_ray.tools.rollout.rollout import roll_out

    options = Options(
        config=config,
        application=application,
        is_dry_run=dry_run,
        neighbour_urls=neighbour or [],
        load_timeout_s=load_timeout,
        inference_timeout_s=inference_timeout,
        drain_timeout_s=drain_timeout,
        smoke_prompt=smoke_prompt,
        smoke_expect=smoke_expect,
        bench_concurrency=bench_concurrency,
        bench_min_tokens_per_s=bench_min_rate,
        restarts=restart,
        stops_first=stop_first,
        allows_key_removal=allow_key_removal,
        allows_two_budgets=allow_two_budgets,
        address=address,
        url=url,
        record=record,
    )
    with _plain_errors():
        roll_out(options, typer.echo, _ask if sys.stdin and sys.stdin.isatty() else None)
