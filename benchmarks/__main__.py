"""Times glm-ray's engine on one GPU, and then vLLM's: python -m benchmarks [--against vllm] [MODEL[:fp8] ...]

Both get random weights, 16,384-token chunks and their prefix caches. Progress goes to stderr, and the tables to stdout.
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.race import cells, results
from benchmarks.race.configs import complete
from benchmarks.race.results import OURS, VLLM
from benchmarks.race.run import Run
from benchmarks.slices import BY_NAME, SLICES


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text} should be KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, cells.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL[:fp8]", help=f"{', '.join(BY_NAME)}, or a folder. fp8 is for the KV cache")
    engines = parser.add_mutually_exclusive_group()
    engines.add_argument("--against", choices=[VLLM], help="time this engine too")
    engines.add_argument("--only", choices=[OURS, VLLM], default=OURS, help="time this engine alone")
    engines.add_argument("--report", nargs="+", type=Path, metavar="FILE", help="time nothing, and merge saved results")
    add("--cells", default=",".join(cells.DEFAULT_CELLS), metavar="CELL,...", help="by default %(default)s")
    add("--save", type=Path, metavar="FILE", help="append the results as JSON lines. The tables show all that it has")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios, as .png or .svg. It needs the plot extra")
    add("--vllm-python", default=sys.executable, metavar="PATH", help="the interpreter that has vLLM")
    settings: dict[str, Any] = {"type": _setting, "action": "append", "default": [], "metavar": "KEY=VALUE"}
    add("--set", **settings, help="a setting of glm-ray's; may be repeated")
    add("--set-vllm", **settings, help="an argument of vLLM's LLM, such as kernel_config.moe_backend=triton")
    add("--lock", type=Path, metavar="FILE", help="commands that share it start side by side, and are timed in turn")
    return parser


def _folder(name: str, scratch: Path) -> Path:
    if name not in BY_NAME:
        if not Path(name, "config.json").is_file():
            raise ValueError(f"{name} is neither a folder with a config.json nor one of {', '.join(BY_NAME)}")
        return Path(name).resolve()
    (folder := scratch / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(complete(BY_NAME[name])))
    return folder


def _runs(arguments: argparse.Namespace, results_path: Path, scratch: Path) -> list[Run]:
    """Raises ValueError for a bad argument, before anything has started."""
    engines = [OURS, VLLM] if arguments.against else [arguments.only]
    if VLLM in engines and arguments.vllm_python == sys.executable and not find_spec("vllm"):
        raise ValueError("this interpreter has no vLLM: name one that does with --vllm-python")
    if VLLM in engines and not shutil.which(arguments.vllm_python):
        raise ValueError(f"--vllm-python {arguments.vllm_python} is no program")
    names = [cells.parse_cell(name).name for name in arguments.cells.split(",")]
    paths = str(results_path.resolve()), str((arguments.lock or scratch / "lock").resolve())
    runs = []
    for model in arguments.models or SLICES:
        name = model.removesuffix(":fp8")
        folder, kv_cache_dtype = _folder(name, scratch), "auto" if name == model else "fp8"
        label = folder.name + model[len(name) :]
        for engine in engines:
            settings = dict(arguments.set if engine == OURS else arguments.set_vllm)
            runs.append(Run(engine, label, str(folder), kv_cache_dtype, names, settings, *paths))
    return runs


def _race(arguments: argparse.Namespace) -> tuple[list[results.Result], list[Run]]:
    """Also returns the runs that failed. Their finished cells are kept, and the others still run."""
    with tempfile.TemporaryDirectory() as scratch:
        results_path = arguments.save or Path(scratch, "results.jsonl")
        runs = _runs(arguments, results_path, Path(scratch))
        results_path.touch()
        results.load([results_path])  # so that nothing is appended to a file of another kind
        vllm_python = str(Path(shutil.which(arguments.vllm_python) or "").absolute())
        failed = [run for run in runs if not run.in_child(sys.executable if run.engine == OURS else vllm_python)]
        return results.load([results_path]), failed


def main(argv: list[str]) -> int:
    arguments = (parser := _parser()).parse_intermixed_args(argv)
    if arguments.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: install glm-ray[plot]")
    if arguments.report and arguments.models:
        parser.error("--report takes no models: it shows all that its files have")
    try:
        found, failed = (results.load(arguments.report), []) if arguments.report else _race(arguments)
        print(results.tables(found), flush=True)
        for run in failed:
            print(f"{run.engine} failed on {run.model}. Its error is above.", file=sys.stderr)
        if arguments.chart:
            from benchmarks.race.chart import draw

            draw(found, arguments.chart)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engine is ended too
    sys.exit(main(sys.argv[1:]))
