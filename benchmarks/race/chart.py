"""Draws how much faster glm-ray is than vLLM: a panel for each model, with a bar for each cell."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race.results import Result, pairs

_CLEAR, _UNCLEAR = "#2a6fb0", "#b8b8b8"


def draw(results: list[Result], path: Path) -> None:
    compared = {key: cells for key, cells in pairs(results).items() if any(pair.lead for pair in cells.values())}
    if not compared:
        raise ValueError("a chart needs a cell that both engines have run on the same kind of GPU")
    names = list(dict.fromkeys(name for cells in compared.values() for name, pair in cells.items() if pair.lead))
    figure = Figure(figsize=(2 + 3.2 * max(2, len(compared)), 1.6 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(compared), sharex=True, sharey=True, squeeze=False)[0]
    has_unclear, largest = False, 1.0
    for panel, ((model, device), cells) in zip(panels, compared.items(), strict=True):
        for name, pair in cells.items():
            if pair.lead:
                bars = panel.barh(names.index(name), pair.lead, 0.7, color=_CLEAR if pair.is_clear else _UNCLEAR)
                panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
                has_unclear, largest = has_unclear or not pair.is_clear, max(largest, pair.lead)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(f"{model}\n{device}", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6), xlim=(0, 1.2 * largest))
    label = "vLLM's time over glm-ray's. Right of the line, glm-ray is faster."
    figure.supxlabel(label + "\nGrey: the runs are too far apart to tell." * has_unclear, fontsize=10)
    figure.savefig(path, dpi=150)
