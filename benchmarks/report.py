"""Results as Markdown tables, JSON and a chart."""

import dataclasses
import json
import platform
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.harness import CORES


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(result):
    lines = [f"### {result.title}", ""]
    if result.rows:
        lines += [f"| Contender | Median {result.unit} | Range | CPU ms | Peak MB |", "|---|--:|--:|--:|--:|"]
        for name, row in result.rows.items():
            cells = [_number(row[key]) if key in row else "" for key in ("median", "min", "max", "cpu_ms", "peak_mb")]
            lines.append("| {} | {} | {} to {} | {} | {} |".format(name, *cells))
        lines.append("")
    lines += ["| Measure | Value | Target |", "|---|--:|---|"] if result.checks else []
    for check in result.checks:
        bounds = [f"{key.replace('_', ' ')} {check[key]:,g}" for key in ("at_least", "at_most") if check[key]]
        verdict = " (**missed**)" if check["met"] is False else ""
        lines.append(f"| {check['what']} | {_number(check['value'])} | {', '.join(bounds)}{verdict} |")
    return "\n".join([*lines, ""])


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in (cpuinfo.read_text() if cpuinfo.exists() else "").splitlines() if "model name" in line]
    return {
        "cpu": names[0].partition(": ")[2] if names else platform.machine(),
        "cores": CORES,
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "packages": {name: version(name) for name in ("grain", "array-record", "numpy", "granular")},
    }


def save(results, folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    document = {"machine": machine(), "frames": frames, "results": list(map(dataclasses.asdict, results))}
    (folder / "results.json").write_text(json.dumps(document, indent=1, default=float) + "\n")
    (folder / "results.md").write_text("\n".join(map(markdown, results)))
    if shown := [result for result in results if len(result.rows) > 1][:2]:
        _chart(shown, folder / "chart.png")


def _chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure((5.5 * len(results), 3.8), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        names = sorted(result.rows, key=result.median)
        colours = [
            "#1f6feb" if n.startswith("ours") else "#d8dee4" if n.startswith("bare") else "#8c959f" for n in names
        ]
        bars = axes.barh(names, [result.median(name) for name in names], color=colours)
        axes.bar_label(bars, [_number(result.median(name)) for name in names], padding=3, fontsize=9)
        axes.set(title=result.title, xlabel=f"{result.unit} on {CORES} cores", xticks=[])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
