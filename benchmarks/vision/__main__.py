"""Checks and times GLM-5.3-Flash's vision tower on a GPU of its own: python -m benchmarks.vision [FOLDER]

Weights are random. The model is `glm-5.3-flash-rank` with the whole tower, or that of a folder's config.json. The exit
status is non-zero if the tower is wrong, if transformers encodes a screenshot sooner, if the plan is more than 3% off
under a flood of the largest images, or if anything compiled after the start. On the CPU only the first counts.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks import report
from benchmarks.slices import WITH_TOWER, write_config
from benchmarks.vision import engine
from benchmarks.vision.images import SCREENSHOT, largest, random_image
from benchmarks.vision.tower import Comparison, Towers
from glm_ray.api.images.sizing import canvas_size, grid_for
from glm_ray.config.model_files import read_config
from glm_ray.memory.sizing import GIB, MIB

_PLAN_TOLERANCE = 0.03


def run(folder: Path, device: torch.device, repeats: int, scratch: Path) -> list[str]:
    """Prints the tables, and returns what failed."""
    config = read_config(folder)
    if (vision := config.vision) is None:
        return [f"{folder} takes no images: {config.no_vision_reason or 'it is a text model'}"]
    results = engine.measure(folder, vision, device, repeats)
    _show_engine(results)

    towers = Towers(folder, vision, device, scratch)
    sizes = {"1920 x 1080": canvas_size(grid_for(SCREENSHOT, vision), vision), "the largest": largest(vision)}
    comparisons = {name: towers.compare(random_image(size, 0), repeats) for name, size in sizes.items()}
    _show_towers(comparisons)
    screenshot = comparisons["1920 x 1080"]
    tower_ms = median(screenshot.our_times_ms)
    print(
        f"\nThe tower takes {tower_ms / median(results.screenshot_times_ms):.0%} of a screenshot's time to first token."
    )

    failures = [f"the tower is wrong on {name}" for name, each in comparisons.items() if not each.errors.are_small]
    if device.type == "cuda" and tower_ms >= median(screenshot.their_times_ms):
        failures.append("transformers encodes a screenshot sooner")
    if results.peak and abs(results.planned_bytes / results.peak.used_bytes - 1) > _PLAN_TOLERANCE:
        failures.append(f"the plan is more than {_PLAN_TOLERANCE:.0%} off")
    return failures + [f"{name} compiled after the start" for name in results.compilations]


def _show_engine(results: engine.EngineResults) -> None:
    report.heading("LLM, time to first token", "ms")
    report.row("a new 1920 x 1080 PNG", results.screenshot_times_ms)
    report.row("as many tokens of text", results.text_times_ms)
    if peak := results.peak:
        print("\n| a flood of the largest images | planned, GiB | peak, GiB | grown after the preflight, MiB |")
        cells = f"{results.planned_bytes / GIB:.2f} | {peak.used_bytes / GIB:.2f} | {peak.grown_bytes / MIB:.0f}"
        print(f"|---|---|---|---|\n| {torch.cuda.get_device_name()} | {cells} |", flush=True)


def _show_towers(comparisons: dict[str, Comparison]) -> None:
    print("\n| largest error of a token, against our float32 | glm-ray, bf16 | transformers, bf16 | in float32 |")
    print("|---|---|---|---|")
    for name, comparison in comparisons.items():
        print(f"| {name} | {' | '.join(f'{error:.1e}' for error in comparison.errors)} |")
    report.heading("encoding, in bf16", "ms")
    for name, comparison in comparisons.items():
        report.row(f"{name}, glm-ray", comparison.our_times_ms)
        report.row(f"{name}, transformers with SDPA", comparison.their_times_ms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as slice_folder, tempfile.TemporaryDirectory() as weights_folder:
        model = arguments.folder or write_config("glm-5.3-flash-rank", Path(slice_folder), **WITH_TOWER)
        failed = run(model, torch.device(arguments.device), arguments.repeats, Path(weights_folder))
    sys.exit(f"Failed: {'; '.join(failed)}." if failed else 0)
