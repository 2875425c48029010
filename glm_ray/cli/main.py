"""The commands and their options. Each imports its own module, so that none waits for another's libraries."""

from pathlib import Path
from typing import Annotated

import typer

from glm_ray.cli.gpus import GPU_MEMORY_MIB
from glm_ray.errors import DeploymentError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Tools for a glm-ray deployment. `serve run CONFIG` starts one."""


@app.command()
def plan(
    config: Annotated[Path, typer.Argument(help="A Serve config, such as deploy.yaml.", metavar="CONFIG")],
    gpu: Annotated[str | None, typer.Option(help=f"The kind of card: {', '.join(GPU_MEMORY_MIB)}.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Or its memory, such as 141GiB or 81559MiB.")] = None,
) -> None:
    """Itemise each shard's memory, from the model's config.json alone. Exits with 1 if it doesn't fit.

    With neither option it plans for this machine: its smallest card, or else its CPU.
    """
    from glm_ray.cli.plan import show_plans

    try:
        show_plans(config, gpu, gpu_memory)
    except DeploymentError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
