"""Writing the model card: what the model is, how to load it, and its data, results and settings.

The card is meant to be published. So it shows only the last component of a path, no URL, and only
those config keys that are listed here.
"""

import posixpath
import re
from collections.abc import Sequence
from typing import Any

import yaml

from megalm.checkpoint.folder import Checkpoint
from megalm.config import RunConfig
from megalm.data.sampling.mixture import source_keys
from megalm.export.bundle import Bundle
from megalm.plan.parameters import parameter_count
from megalm.pretrained.weights import Weights
from megalm.run_files import read_metrics

# Numbers and choices only, by section; True stands for all of a section. A key that is not listed,
# such as a new one, is not published.
_PUBLISHED_KEYS: dict[str, Any] = {
    "run": {"seed"},
    "model": True,
    "data": {"split", "split_order", "seq_length"},
    "train": {"steps", "tokens", "epochs", "hours", "global_batch_size", "precision", "z_loss"},
    "optimizer": True,
    "schedule": True,
    "anneal": {"after_step", "steps", "lr"},
}
_PATH_KEYS = {"model": {"patching": {"entropy_model"}}}  # among those, and so left out
_PUBLISHED_METRICS = "(loss|bits_per_byte|(masked_lm|sentence_order)_loss)"
_SPLIT_BY_METRIC_PREFIX = {"": "Training", "eval_": "Validation", "test_": "Test"}


def model_card(
    weights: Weights, name: str, architecture: str | None, bundle: Bundle, precision: str
) -> str:
    """Return the export's `README.md`, with `name` as its title.

    `architecture` is the name of the `transformers` class, or None for Meta's format.
    """
    config = weights.config
    task = "text-generation" if config.model.causal else "fill-mask"
    if architecture:
        format_name = f"`transformers`' `{architecture}`"
        usage = (
            f'from transformers import pipeline\n\npipe = pipeline("{task}", model=FOLDER_OR_NAME)'
        )
    else:
        format_name = "the names of Meta's code"
        usage = "import megalm\n\nmodel = megalm.load(FOLDER_OR_NAME)"
    paragraphs = [
        _front_matter(config, task, is_hf=bool(architecture)),
        f"# {_inline_code(name)}",
        f"A {config.model.family.upper()} model of {parameter_count(config.model):,} "
        f"parameters, exported by megalm in {precision} under {format_name}.",
        _code_block("python", bundle.usage or usage),
    ]
    if bundle.differences:
        bullets = "\n".join(f"- {difference}" for difference in bundle.differences)
        paragraphs += ["## Known differences", bullets]
    if isinstance(weights, Checkpoint):
        paragraphs += ["## Data", _sources_table(weights), _training_summary(weights)]
        paragraphs += ["## Results", _results_table(weights)]
    paragraphs += ["## Settings", _code_block("yaml", _published_settings(weights))]
    return "\n\n".join(paragraphs) + "\n"


def _front_matter(config: RunConfig, task: str, *, is_hf: bool) -> str:
    """Return the YAML header from which the Hub takes the model's task, tags and language."""
    metadata: dict[str, Any] = {"pipeline_tag": task, "tags": ["megalm", config.model.family]}
    if config.data.language not in ("auto", "en"):  # older runs stored an unset language as "en"
        metadata["language"] = config.data.language
    if is_hf:
        metadata["library_name"] = "transformers"
    return f"---\n{yaml.safe_dump(metadata)}---"


def _sources_table(checkpoint: Checkpoint) -> str:
    """Return a table of the training sources, with each one's share of the samples.

    A source's cursor counts the samples that were drawn from it. If the checkpoint has cursors,
    the shares are of those samples, and sources that have since left the blend are listed too.
    For an older checkpoint they are the shares in its blend.
    """
    total_samples = checkpoint.progress.samples
    # `places` is the stored name of the cursors. `checkpoint.data` has a record for each source.
    cursors = dict(checkpoint.data_state.places) if checkpoint.data_state else {}
    if cursors:
        shares = []
        for key in source_keys(record["fingerprint"] for record in checkpoint.data):
            cursor = cursors.pop(key, None)
            shares.append(0 if cursor is None else cursor.drawn / total_samples)
    else:
        shares = [record["share"] for record in checkpoint.data]

    rows = []
    for source, share, record in zip(checkpoint.sources, shares, checkpoint.data, strict=True):
        sizes = [f"{record['documents']:,}", f"{record['tokens']:,}"]
        rows.append([_public_name(source), f"{share:.1%}", *sizes])
    for cursor in cursors.values():  # those that have left the blend
        if cursor.drawn:
            rows.append([_public_name(cursor.name), f"{cursor.drawn / total_samples:.1%}", "", ""])
    return _markdown_table(["Source", "Share", "Training documents", "Tokens in the source"], rows)


def _training_summary(checkpoint: Checkpoint) -> str:
    """Return a paragraph on the training's length, initial weights and tokenizer."""
    config = checkpoint.config
    progress = checkpoint.progress
    summary = f"Trained for {progress.step:,} steps on {progress.tokens:,} tokens"
    if config.train.init_from:
        summary += f", from the weights of {_public_name(config.train.init_from)}"
    summary += f". The tokenizer is {_public_name(config.tokenizer.name)}."
    if checkpoint.averaged_steps:
        steps = ", ".join(str(step) for step in checkpoint.averaged_steps)
        summary += f" The weights are the mean of those at steps {steps}."
    if checkpoint.phased_config:
        summary += " The settings below are those of its last phase."
    return summary


def _results_table(checkpoint: Checkpoint) -> str:
    """Return a table of the losses at the checkpoint's step, or a sentence if there are none."""
    metrics = _metrics_at_step(checkpoint)
    rows = []
    for prefix, split in _SPLIT_BY_METRIC_PREFIX.items():
        for key, value in metrics.items():
            if re.fullmatch(prefix + _PUBLISHED_METRICS, key) and value is not None:
                metric = key.removeprefix(prefix).replace("_", " ")
                rows.append([f"{split} {metric}", f"{value:.4f}"])
    if not rows:
        return "This step was not evaluated."
    return _markdown_table(["At this step", "Value"], rows)


def _metrics_at_step(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what the run logged at the checkpoint's step.

    A checkpoint that was moved out of its run knows only its validation loss.
    """
    metrics: dict[str, Any] = {}
    if checkpoint.validation_loss is not None:
        metrics["eval_loss"] = checkpoint.validation_loss
    if checkpoint.folder.parent.name == "checkpoints" and not checkpoint.averaged_steps:
        run_folder = checkpoint.folder.parent.parent
        for line in read_metrics(run_folder):
            if line["step"] == checkpoint.progress.step:
                metrics |= line
    return metrics


def _published_settings(weights: Weights) -> str:
    """Return the published config keys as YAML. Weights from elsewhere have only `model`."""
    keys = _PUBLISHED_KEYS if isinstance(weights, Checkpoint) else {"model"}
    sections = weights.config.model_dump(
        mode="json", include=keys, exclude=_PATH_KEYS, exclude_none=True
    )
    sections = {name: section for name, section in sections.items() if section}
    return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True).rstrip()


def _public_name(path_or_url: str) -> str:
    """Return a path's last component as inline code.

    A URL is hidden whole, as any component of it may be what grants access.
    """
    if "://" in path_or_url:
        return _inline_code("(a URL)")
    name = posixpath.basename(path_or_url.rstrip("/"))
    return _inline_code(name or "(unnamed)")


def _markdown_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = []
    for cells in [titles, ["---"] * len(titles), *rows]:
        escaped = [cell.replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def _inline_code(text: str) -> str:
    """Return `text` as a Markdown code span on one line, so that nothing in it is markup."""
    fence = _fence(text, least_length=1)
    return f"{fence} {' '.join(text.split())} {fence}"


def _code_block(language: str, text: str) -> str:
    fence = _fence(text, least_length=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least_length: int) -> str:
    """Return more backticks than `text` has in a row, so that the text cannot close the fence."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least_length, longest + 1)
