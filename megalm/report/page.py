"""The report's HTML page. It holds no script and fetches nothing.

Each function that is named after a section of the page returns or yields that section's HTML.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from megalm.evaluation.tables import before_and_after
from megalm.report import plots
from megalm.report.runs import RunHistory
from megalm.run_files import CONFIG, METRICS

HEADING = "<h1>Training report</h1>"  # by which `megalm report` knows a file that it may replace

_PLOT_TITLES = {
    "loss": "Loss (dots: validation)",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Throughput, in tokens per second",
}
_SOURCE_PLOT_TITLES = {
    "eval_loss": "Validation loss by source",
    "eval_bits_per_byte": "Validation bits per byte by source",
}
# These depend on what a token is. So runs share these plots only if they have the same `unit`,
# which is their family and tokenizer.
_PLOTTED_BY_UNIT = ("loss", "tokens_per_s")
# The columns of the summary that show a metric's last value, each with the metric and its format.
_SUMMARY_COLUMNS = {
    "Step": ("step", ",.0f"),
    "Tokens": ("tokens", ",.0f"),
    "Loss": ("loss", ".4f"),
    "Validation loss": ("eval_loss", ".4f"),
    "Test loss": ("test_loss", ".4f"),
    "Skipped updates": ("skipped_updates", ",.0f"),
}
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


def render_page(folders: Sequence[Path]) -> str:
    """Return the HTML of a report on the runs in these folders."""
    runs = _read_runs(folders)
    title = escape(", ".join(run.name for run in runs))
    curves = _curves_section(runs)
    return "\n".join(
        [
            '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style>",
            HEADING,
            _summary_section(runs),
            *_branch_notes(runs),
            *_held_out_warnings(runs),
            *_before_and_after_section(runs),
            *_bits_per_byte_section(runs),
            curves,
            *_phases_section(runs),
            *_restarts_section(runs),
            *_settings_section(runs),
            "</html>",
        ]
    )


def _read_runs(folders: Sequence[Path]) -> list[RunHistory]:
    """Read the runs. They are called by their folders' names, or all by path if two names match.

    The run that an anneal branches from is read too, if it is found and was not named.
    """
    folders = list(folders)
    runs = []
    parents = {}  # the number of each anneal's parent, by its own number
    for number, folder in enumerate(folders):  # this also visits the parents that it appends
        runs.append(RunHistory.read(folder))
        candidates = runs[number].parent_folders()
        known = [known_folder.resolve() for known_folder in folders]
        for candidate in candidates:
            if candidate == known[number] or not _is_run(candidate):
                continue
            if candidate not in known:
                folders.append(candidate)
                known.append(candidate)
            parents[number] = known.index(candidate)
            break

    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    palette = matplotlib.colormaps["tab10" if len(folders) <= 10 else "tab20"]
    for number, run in enumerate(runs):
        colour = to_hex(palette(number % palette.N))
        runs[number] = replace(run, name=names[number], colour=colour)
    for number, parent in parents.items():
        runs[number] = replace(runs[number], parent=runs[parent])
    return runs


def _is_run(folder: Path) -> bool:
    return (folder / METRICS).is_file() and (folder / CONFIG).is_file()


def _summary_section(runs: Sequence[RunHistory]) -> str:
    rows = []
    for run in runs:
        last_values = [run.format_last(metric, spec) for metric, spec in _SUMMARY_COLUMNS.values()]
        rows.append([_run_label(run), escape(run.status), *last_values, escape(run.unit)])
    return _table(["Run", "Status", *_SUMMARY_COLUMNS, "Tokens and losses of"], rows)


def _branch_notes(runs: Sequence[RunHistory]) -> Iterator[str]:
    """Yield a sentence for each anneal, which says where it branches."""
    for run in runs:
        if run.parent:
            origin = f"{_run_label(run.parent)}, at the diamond in the plots"
        elif run.start_step:
            origin = f"{escape(str(run.settings.get('anneal.checkpoint')))}, which is not found"
        else:
            continue
        yield f"<p>{_run_label(run)} is an anneal from step {run.start_step:,} of {origin}.</p>"


def _before_and_after_section(runs: Sequence[RunHistory]) -> Iterator[str]:
    """Yield each run's table of its sources and tasks, unless that would be a single figure."""
    figures = []
    for run in runs:
        table = before_and_after(run.metrics, run.jobs, run.start_step)
        if table and (len(table.rows) > 1 or len(table.titles) > table.name_columns + 1):
            rows = [map(escape, row) for row in table.rows]
            figures.append(_figure(_run_label(run), _table(map(escape, table.titles), rows)))
    if figures:
        yield "<h2>Each source, before and after</h2>"
        yield from figures


def _held_out_warnings(runs: Sequence[RunHistory]) -> Iterator[str]:
    """Yield a warning for each held-out split whose scores may come from different documents."""
    for split in ("validation", "test"):
        identifiers = {name for run in runs for name in run.held_out_identifiers(split)}
        if len(identifiers) > 1:
            subject = "These runs" if len(runs) > 1 else "This run's jobs"
            yield (
                f"<p><strong>{subject} may have held out different text for the {split} scores, "
                f"and then those do not compare.</strong> Give them one data.{split}, or score "
                "each on one file with megalm eval --data.</p>"
            )


def _bits_per_byte_section(all_runs: Sequence[RunHistory]) -> Iterator[str]:
    """Yield the comparison by bits per byte, which depends on neither family nor tokenizer.

    Runs without such scores are only named, and nothing is yielded if no run has any.
    """
    runs = [run for run in all_runs if _has_bits_by_flops(run)]
    if not runs:
        return
    yield "<h2>Held-out bits per byte against training FLOPs</h2>"
    if any(run.evaluation_sampling() != runs[0].evaluation_sampling() for run in runs):
        yield (
            "<p>An evaluation scores at most eval.batches batches, so these runs may have drawn "
            "different samples of their text, and a small gap may be chance. megalm eval scores "
            "all of it, as does a run with eval.batches=null.</p>"
        )
    rows = []
    for run in runs:
        flops, validation_bits = run.bits_by_flops()[:, -1]
        flops_text = f"{flops:.3g}" if run.curve("flops").size else f"{flops:.3g} (estimated)"
        test_bits = run.format_last("test_bits_per_byte", ".4f")
        rows.append([_run_label(run), flops_text, f"{validation_bits:.4f}", test_bits])
    table = _table(["Run", "FLOPs", "Validation bits per byte", "Test bits per byte"], rows)
    yield f'<div class="plots"><figure>{plots.plot_bits_by_flops(runs)}</figure>{table}</div>'
    for run in runs:
        if run.settings.get("train.init_from"):
            yield f"<p>{_run_label(run)} started from a model whose FLOPs are not counted.</p>"
        if run.settings.get("model.patching.mode") == "entropy":
            yield f"<p>{_run_label(run)} has an entropy model, whose FLOPs are not counted.</p>"
    left_out = [_run_label(run) for run in all_runs if run not in runs]
    if left_out:
        yield f"<p>Without held-out bits per byte: {' '.join(left_out)}</p>"


def _has_bits_by_flops(run: RunHistory) -> bool:
    """Return whether any evaluation of the run has both finite bits per byte and known FLOPs."""
    return bool(np.isfinite(run.bits_by_flops()).all(axis=0).any())


def _curves_section(runs: Sequence[RunHistory]) -> str:
    runs_by_unit = defaultdict[str, list[RunHistory]](list)
    for run in runs:
        runs_by_unit[run.unit].append(run)
    figures = []
    for metric, title in _PLOT_TITLES.items():
        if metric in _PLOTTED_BY_UNIT and len(runs_by_unit) > 1:
            for unit, unit_runs in runs_by_unit.items():
                caption = f"{title}: {escape(unit)}"
                figures.append(_figure(caption, plots.plot_metric(unit_runs, metric)))
        else:
            figures.append(_figure(title, plots.plot_metric(runs, metric)))
    for run in runs:
        for metric, title in _SOURCE_PLOT_TITLES.items():
            if len(run.source_curves(metric)) > 1:
                figures.append(_sources_figure(run, metric, title))
    return f'<h2>Curves</h2><div class="plots">{"".join(figures)}</div>'


def _sources_figure(run: RunHistory, metric: str, title: str) -> str:
    """Return the figure of a run's metric by source, with its legend."""
    plot, colours = plots.plot_sources(run, metric)
    legend = " ".join(_label(source, colour) for source, colour in colours.items())
    return _figure(f"{title}: {_run_label(run)}", f"{plot}<p>{legend}</p>")


def _phases_section(runs: Sequence[RunHistory]) -> Iterator[str]:
    rows = []
    for run in runs:
        for step_before, changes in run.phases():
            rows.append([_run_label(run), f"{step_before + 1:,.0f}", escape(changes)])
    if rows:
        yield "<h2>Phases</h2><p>They begin at the dotted lines above.</p>"
        yield _table(["Run", "From step", "Settings"], rows)


def _restarts_section(runs: Sequence[RunHistory]) -> Iterator[str]:
    rows = []
    for run in runs:
        for job in run.restarts:
            cells = [escape(str(job.get(key, ""))) for key in ("step", "time", "layout", "kernels")]
            rows.append([_run_label(run), *cells])
    yield "<h2>Restarts</h2>"
    if rows:
        yield "<p>They are the dashed lines above.</p>"
        yield _table(["Run", "From step", "Time", "Layout", "Kernels"], rows)
    else:
        yield "<p>None.</p>"


def _settings_section(runs: Sequence[RunHistory]) -> Iterator[str]:
    """Yield a table of the settings in which the runs differ, and a folded one of the others."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    differing_rows = []
    common_rows = []
    for key in keys:
        values = [escape(str(run.settings.get(key, ""))) for run in runs]
        if len(set(values)) > 1:
            differing_rows.append([escape(key), *values])
        else:
            common_rows.append([escape(key), values[0]])
    if len(runs) > 1:
        yield "<h2>Settings that differ</h2>"
        if differing_rows:
            yield _table(["Key", *map(_run_label, runs)], differing_rows)
        else:
            yield "<p>None.</p>"
        yield "<h2>Settings in common</h2>"
    else:
        yield "<h2>Settings</h2>"
    table = _table(["Key", "Value"], common_rows)
    yield f"<details><summary>{len(common_rows)} keys</summary>{table}</details>"


def _figure(caption: str, content: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{content}</figure>"


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a table. The titles and cells are HTML, so the caller escapes them."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = ""
    for row in rows:
        cells = "".join(f"<td>{cell}</td>" for cell in row)
        body += f"<tr>{cells}</tr>"
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def _run_label(run: RunHistory) -> str:
    return _label(run.name, run.colour)


def _label(name: str, colour: str) -> str:
    """Return a name after a small square in its colour."""
    return f'<span style="color:{colour}">&#9632;</span>&nbsp;{escape(name)}'
