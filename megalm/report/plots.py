"""The report's plots, as SVG.

No name of a run or a source enters them, as matplotlib would read some names as mathematics.
"""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from megalm.report.runs import RunHistory

_MAX_POINTS = 2000  # that are drawn of one curve


def plot_metric(runs: Sequence[RunHistory], metric: str) -> str:
    """Return a plot of one metric against the step. That of `loss` has the validation loss too."""
    figure, axes = _new_figure("step")
    for run in runs:
        steps, values = _downsample(run.curve(metric))
        marker = "." if len(steps) < 3 else ""  # so short a line would hardly show
        axes.plot(steps, values, color=run.colour, linewidth=1.2, marker=marker)
        if metric == "loss":
            validation = _downsample(run.curve("eval_loss"))
            axes.plot(*validation, "o", color=run.colour, markeredgecolor="white")
        _draw_branch(axes, run.branch_point(metric), run.curve(metric), run.colour)
        _draw_phases_and_restarts(axes, run)
    if metric != "loss":
        axes.set_ylim(bottom=0)
    if metric == "tokens_per_s":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure, metric + runs[0].colour)


def plot_bits_by_flops(runs: Sequence[RunHistory]) -> str:
    """Return a plot of the validation bits per byte against the training FLOPs."""
    figure, axes = _new_figure("training FLOPs")
    for run in runs:
        curve = _downsample(run.bits_by_flops())
        axes.plot(*curve, "o-", color=run.colour, markeredgecolor="white")
        if run.parent:
            steps, bits_per_byte = run.branch_point("eval_bits_per_byte")
            point = np.stack([run.parent.flops(steps), bits_per_byte])
            _draw_branch(axes, point[:, steps > 0], curve, run.colour)
    axes.set_xscale("log")
    return _svg(figure, "flops")


def plot_sources(run: RunHistory, metric: str) -> tuple[str, dict[str, str]]:
    """Return a plot of a metric for each source, and each source's colour in it."""
    figure, axes = _new_figure("step")
    palette = matplotlib.colormaps["Dark2"]
    colours = {}
    for number, (source, curve) in enumerate(run.source_curves(metric).items()):
        colours[source] = to_hex(palette(number % palette.N))
        axes.plot(*_downsample(curve), ".-", color=colours[source], linewidth=1.2)
    _draw_phases_and_restarts(axes, run)
    return _svg(figure, f"{metric} by source{run.colour}"), colours


def _new_figure(x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _svg(figure: Figure, salt: str) -> str:
    """Return the figure as an `<svg>` element. `salt` keeps its ids apart from other figures'."""
    file = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": salt}):
        figure.savefig(file, format="svg", metadata=no_metadata)
    _, opening, rest = file.getvalue().partition("<svg")  # without the XML declaration
    return opening + rest


def _draw_branch(axes: Axes, branch_point: np.ndarray, curve: np.ndarray, colour: str) -> None:
    """Join an anneal's curve to the point of its parent's that it branches from, if it has one."""
    if branch_point.size:
        joint = np.hstack([branch_point, curve[:, :1]])
        axes.plot(*joint, color=colour, linewidth=1.2, marker="D", markevery=[0], markersize=5)


def _draw_phases_and_restarts(axes: Axes, run: RunHistory) -> None:
    """Draw a dotted line where a phase began, and a dashed one where a job resumed the run."""
    for step, _ in run.phases():
        axes.axvline(step, color=run.colour, linestyle=":", linewidth=1.2)
    for step in {job["step"] for job in run.restarts}:
        axes.axvline(step, color=run.colour, linestyle="--", linewidth=0.8, alpha=0.7)


def _downsample(curve: np.ndarray) -> np.ndarray:
    """Return about `_MAX_POINTS` points of a [2, points] curve, or all of a shorter one.

    Each stretch of the curve keeps its lowest and its highest point, so that no spike is lost.
    """
    point_count = curve.shape[1]
    if point_count <= _MAX_POINTS:
        return curve
    values = np.nan_to_num(curve[1], nan=np.nanmean(curve[1]))
    chosen = {0, point_count - 1}
    for stretch in np.array_split(np.arange(point_count), _MAX_POINTS // 2):
        chosen.add(stretch[np.argmin(values[stretch])])
        chosen.add(stretch[np.argmax(values[stretch])])
    return curve[:, sorted(chosen)]
