"""One HTML page for some runs. It holds no script and fetches nothing.

Names never enter the plots, whose library would read some of them as mathematics.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Self

import matplotlib
import numpy as np
import yaml
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from megalm.config.files import leaves
from megalm.errors import UserError
from megalm.history import CONFIG, METRICS, read_metrics, read_starts, read_status
from megalm.urls import tree_without_secrets

_PLOTS = {
    "loss": "Loss (dots: validation)",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Throughput, in tokens per second",
}
_MOST_POINTS = 2000
HEADING = "<h1>Training report</h1>"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { font-size: 1.15rem; margin-top: 2rem } figcaption { font-weight: 600 } figure { margin: 0 }
.plots { display: grid; gap: 1rem 2rem;
         grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)) }
svg { width: 100%; height: auto } .wide { overflow-x: auto } table { border-collapse: collapse }
td, th { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0;
         border-bottom: 1px solid #ddd; overflow-wrap: break-word; max-width: 26rem }
"""


@dataclass(frozen=True)
class Run:
    name: str
    colour: str
    status: str
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    restarts: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path, name: str, colour: str) -> Self:
        if not (folder / METRICS).is_file():
            problem = f"has no {METRICS}" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {problem}. Name a run folder.")
        try:
            settings = dict(leaves(yaml.safe_load((folder / CONFIG).read_bytes())))
            settings = tree_without_secrets(settings)
            status = read_status(folder)
            lines, starts = list(read_metrics(folder)), list(read_starts(folder))
        except (OSError, yaml.YAMLError, AttributeError) as error:
            raise UserError(f"Cannot read the run {folder}: {error}") from None
        return cls(name, colour, status, settings, lines, starts[1:])

    def curve(self, key: str) -> np.ndarray:
        """[2, points]: steps and values. A value that was not finite leaves a gap."""
        points = [(line["step"], line[key]) for line in self.lines if key in line]
        return np.array(points, dtype=float).reshape(-1, 2).T

    def last(self, key: str, form: str) -> str:
        values = self.curve(key)[1]
        return format(values[-1], form) if len(values) else ""

    def phases(self) -> list[tuple[float, str]]:
        """Of those that it has reached: the last step before each, and what it sets."""
        found, (steps, tokens) = [], np.hstack([np.zeros((2, 1)), self.curve("tokens")])
        for phase in self.settings.get("phases") or ():
            changes = dict(leaves(phase))
            if first := changes.pop("from_step", None):
                step = first - 1
            else:  # between two lines of the metrics
                step = np.ceil(np.interp(changes.pop("from_tokens", 0), tokens, steps))
            if step < steps[-1]:
                found.append((step, ", ".join(f"{key}={own}" for key, own in changes.items())))
        return found

    def source_curves(self) -> dict[str, np.ndarray]:
        points = defaultdict(list)
        for line in self.lines:
            for name, loss in (line.get("eval_loss_by_source") or {}).items():
                points[name].append((line["step"], loss))
        return {name: np.array(own, dtype=float).T for name, own in points.items()}

    @property
    def label(self) -> str:
        return _label(self.name, self.colour)


def page(folders: Sequence[Path]) -> str:
    short = [folder.resolve().name for folder in folders]
    names = short if len(set(short)) == len(short) else list(map(str, folders))
    palette = matplotlib.colormaps["tab10" if len(folders) <= 10 else "tab20"]
    colours = (to_hex(palette(number % palette.N)) for number in range(len(folders)))
    runs = list(map(Run.read, folders, names, colours))
    figures = [
        f"<figure><figcaption>{title}</figcaption>{_plot(runs, key)}</figure>"
        for key, title in _PLOTS.items()
    ]
    figures += [_by_source(run) for run in runs if len(run.source_curves()) > 1]
    parts = [
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(', '.join(names))}</title><style>{_STYLE}</style>",
        HEADING,
        _summary(runs),
        f'<h2>Curves</h2><div class="plots">{"".join(figures)}</div>',
    ]
    return "\n".join([*parts, *_phases(runs), *_restarts(runs), *_settings(runs), "</html>"])


def _summary(runs: Sequence[Run]) -> str:
    columns = {
        "Step": ("step", ",.0f"),
        "Tokens": ("tokens", ",.0f"),
        "Loss": ("loss", ".4f"),
        "Validation loss": ("eval_loss", ".4f"),
        "Test loss": ("test_loss", ".4f"),
        "Skipped updates": ("skipped_updates", ",.0f"),
    }
    rows = (
        [run.label, escape(run.status), *(run.last(*column) for column in columns.values())]
        for run in runs
    )
    return _table(["Run", "Status", *columns], rows)


def _phases(runs: Sequence[Run]) -> Iterator[str]:
    rows = [
        [run.label, f"{step + 1:,.0f}", escape(changes)]
        for run in runs
        for step, changes in run.phases()
    ]
    if rows:
        yield "<h2>Phases</h2><p>They begin at the dotted lines above.</p>"
        yield _table(["Run", "From step", "Settings"], rows)


def _restarts(runs: Sequence[Run]) -> Iterator[str]:
    keys = "step", "time", "layout", "kernels"
    rows = [
        [run.label, *(escape(str(start.get(key, ""))) for key in keys)]
        for run in runs
        for start in run.restarts
    ]
    yield "<h2>Restarts</h2>"
    yield "<p>They are the dashed lines above.</p>" if rows else "<p>None.</p>"
    yield _table(["Run", "From step", "Time", "Layout", "Kernels"], rows) if rows else ""


def _settings(runs: Sequence[Run]) -> Iterator[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    values = {key: [str(run.settings.get(key, "")) for run in runs] for key in keys}
    differing = [[key, *own] for key, own in values.items() if len(set(own)) > 1]
    common = [[key, own[0]] for key, own in values.items() if len(set(own)) == 1]
    if len(runs) > 1:
        yield "<h2>Settings that differ</h2>"
        rows = (map(escape, row) for row in differing)
        yield _table(["Key", *(run.label for run in runs)], rows) if differing else "<p>None.</p>"
    yield f"<h2>{'Settings in common' if len(runs) > 1 else 'Settings'}</h2>"
    table = _table(["Key", "Value"], (map(escape, row) for row in common))
    yield f"<details><summary>{len(common)} keys</summary>{table}</details>"


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def _by_source(run: Run) -> str:
    figure, axes = _figure()
    palette, labels = matplotlib.colormaps["Dark2"], []
    for number, (name, curve) in enumerate(run.source_curves().items()):
        axes.plot(
            *_thinned(curve),
            ".-",
            color=(colour := to_hex(palette(number % palette.N))),
            linewidth=1.2,
        )
        labels.append(_label(name, colour))
    _mark(axes, run)
    caption = f"<figcaption>Validation loss by source: {run.label}</figcaption>"
    return f"<figure>{caption}{_svg(figure, run.colour)}<p>{' '.join(labels)}</p></figure>"


def _label(name: str, colour: str) -> str:
    return f'<span style="color:{colour}">&#9632;</span>&nbsp;{escape(name)}'


def _figure() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _plot(runs: Sequence[Run], key: str) -> str:
    figure, axes = _figure()
    for run in runs:
        _draw(axes, run, key)
    if key != "loss":
        axes.set_ylim(bottom=0)
    if key == "tokens_per_s":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure, key)


def _svg(figure: Figure, key: str) -> str:
    """`key` keeps its ids apart from the other figures'."""
    file, no_metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Type", "Format"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": key}):
        figure.savefig(file, format="svg", metadata=no_metadata)
    return "<svg" + file.getvalue().partition("<svg")[2]


def _draw(axes: Axes, run: Run, key: str) -> None:
    steps, values = _thinned(run.curve(key))
    axes.plot(steps, values, color=run.colour, linewidth=1.2, marker="." if len(steps) < 3 else "")
    if key == "loss":
        axes.plot(*_thinned(run.curve("eval_loss")), "o", color=run.colour, markeredgecolor="white")
    _mark(axes, run)


def _mark(axes: Axes, run: Run) -> None:
    for step, _ in run.phases():
        axes.axvline(step, color=run.colour, linestyle=":", linewidth=1.2)
    for step in {start["step"] for start in run.restarts}:
        axes.axvline(step, color=run.colour, linestyle="--", linewidth=0.8, alpha=0.7)


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Each stretch keeps its lowest and its highest point, so that no spike is lost."""
    if curve.shape[1] <= _MOST_POINTS:
        return curve
    stretches = np.array_split(np.arange(curve.shape[1]), _MOST_POINTS // 2)
    values = np.nan_to_num(curve[1], nan=np.nanmean(curve[1]))
    kept = {at[pick(values[at])] for at in stretches for pick in (np.argmin, np.argmax)}
    return curve[:, sorted(kept | {0, curve.shape[1] - 1})]
