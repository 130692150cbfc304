"""The `data` section, and the parsers of its blends, splits, encodings and languages."""

import codecs
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, field_validator

from megalm.config.section import EXECUTION, KEEP_ON_RESUME, SAMPLE_ORDER, Section, Share
from megalm.urls import redact_url, without_secrets

# The names of languages that Megatron-LM's --lang takes, with their codes.
_LANGUAGE_CODES = {
    "czech": "cs", "danish": "da", "dutch": "nl", "english": "en", "estonian": "et",
    "finnish": "fi", "french": "fr", "german": "de", "greek": "el", "italian": "it",
    "malayalam": "ml", "norwegian": "no", "polish": "pl", "portuguese": "pt", "russian": "ru",
    "slovene": "sl", "spanish": "es", "swedish": "sv", "turkish": "tr",
}  # fmt: skip

Blend = str | list[int | float | str]


def _check_blend(blend: Any) -> Any:
    if blend is not None:
        parse_blend(blend)
    return blend


CheckedBlend = Annotated[Blend, BeforeValidator(_check_blend)]


@dataclass(frozen=True)
class BlendEntry:
    """One source of a blend, with its weight."""

    name: str
    weight: Fraction | None  # None weighs the source by its size


class DataConfig(Section):
    """The `data` section: the sources, their splits, and how raw text is read."""

    blend: Annotated[CheckedBlend | None, EXECUTION] = None
    """The training data: a [source](data.md#sources), a list of sources, or weight and source in
    turn. Default: required to train."""
    validation: Annotated[CheckedBlend | None, EXECUTION] = None
    """The validation data, in the forms of `data.blend`. The validation share of `data.split` then
    goes to training."""
    test: Annotated[CheckedBlend | None, EXECUTION] = None
    """The test data, in the forms of `data.blend`. The test share of `data.split` then goes to
    training."""
    split: Annotated[str, SAMPLE_ORDER] = "980,10,10"
    """The relative weights by which a source of text is divided into training, validation and test
    documents."""
    split_order: Annotated[Literal["file", "random"], SAMPLE_ORDER] = "file"
    """Where `data.split` takes the held-out documents: from a source's end (`file`), or at
    `random`."""
    seq_length: Annotated[PositiveInt, SAMPLE_ORDER] = 512
    """The sequence length: the most tokens in a sample, special ones included; for BLT, patches.
    Default: 512, unless [the initial weights](initial-weights.md) supply a lower one."""
    end_token: Annotated[str | None, SAMPLE_ORDER] = None
    """The special token that [ends a GPT's documents](data.md#start-and-end-tokens), except
    conversations. Default: the one that the data has, or that of the run in `train.init_from`, or
    the tokenizer's end of a text (not of a turn)."""
    text_key: str | None = None
    """The [key or column](formats.md#the-texts-column) that holds a raw source's text. Default:
    detected, such as `text`, `smiles`, `content` or a conversation's `messages`."""
    text_unit: Annotated[Literal["auto", "line", "paragraph", "file"], KEEP_ON_RESUME] = "auto"
    """What one document is in plain text: a `line`, a `paragraph` or a `file`. `auto` decides by
    [the text's layout](formats.md#plain-text)."""
    encoding: str = "utf-8"
    """The character encoding of raw text."""
    on_error: Literal["stop", "skip"] = "stop"
    """Whether a [bad record](formats.md#bad-records) must `stop` the job. `skip` sets it aside."""
    max_unknown: Annotated[Share | None, EXECUTION, KEEP_ON_RESUME] = None
    """The largest share of a source that may be [unknown to the tokenizer](data.md#sources), 0 to
    1. Default: 0.05, but no character of a molecule may be left out."""
    language: Annotated[str, KEEP_ON_RESUME] = "auto"
    """The code of the language whose rules split raw text into sentences. `auto` detects it."""
    legacy_sources: Annotated[tuple[str, ...], EXECUTION, KEEP_ON_RESUME] = ()
    """The sources that are read as by megalm's first release: with a folder's validation and test
    files, and without a sentence's leading space. Default: a run's sources, if that release began
    the run."""
    shards_per_epoch: PositiveInt = 1
    """For pre-masked data, the number of shards that make one of `train.epochs`."""
    cache_dir: Annotated[str | None, EXECUTION] = None
    """The [cache](data.md#the-cache) of indexed text. Default: `.megalm-cache` beside `run.dir`."""
    workers: Annotated[NonNegativeInt | None, EXECUTION] = None
    """The number of loader processes for each rank. Default: its spare cores, 1 to 8; CPU: 0."""

    def is_legacy(self, source: str) -> bool:
        """Return whether `legacy_sources` has this source, with or without a URL's secrets."""
        return without_secrets(source) in map(without_secrets, self.legacy_sources)

    @field_validator("legacy_sources", mode="before")
    @classmethod
    def _accept_single_source(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [value]
        return value or ()

    @field_validator("split", mode="before")
    @classmethod
    def _normalize_split(cls, value: Any) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        parse_split(text)  # raises if it is not valid
        return text

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, value: str) -> str:
        return encoding_name(value)

    @field_validator("language", mode="before")
    @classmethod
    def _normalize_language(cls, value: Any) -> str:
        if value is False:  # YAML reads `no`, the code for Norwegian, as false
            value = "no"
        return language_code(str(value))


def encoding_name(encoding: str) -> str:
    """Return Python's standard name for a text encoding, or raise `ValueError`."""
    try:
        "".encode(encoding)  # refuses the codecs that are not for text
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise ValueError(f"expected an encoding such as cp1252; got {encoding!r}") from None


def language_code(language: str) -> str:
    """Return the lower-case code of a language such as `Swedish` or `de-DE`, or `auto`.

    Raise `ValueError` for anything else, which the sentence splitter would silently treat as
    English.
    """
    name = re.split("[-_]", language.strip().lower())[0]
    code = _LANGUAGE_CODES.get(name, name)
    if not re.fullmatch("[a-z]{2,3}|auto", code):
        raise ValueError(f"expected a language code such as en, sv or de; got {language!r}")
    return code


def parse_blend(blend: Any) -> list[BlendEntry]:
    """Parse one source, a list of sources, or a list of weight and source in turn.

    Raise `ValueError` for anything else.
    """
    items = blend if isinstance(blend, list) else [blend]
    for item in items:
        redact_url(str(item))  # this remembers a URL with spaces, so that messages can redact it
    # A single item is a source even if it looks like a number.
    if len(items) == 1 and _is_nonblank_text(items[0]):
        return [BlendEntry(items[0], weight=None)]
    if items and all(map(_is_source_name, items)):
        return [BlendEntry(name, weight=None) for name in items]

    weights = [_parse_number(item) for item in items[::2]]
    names = items[1::2]
    is_in_pairs = len(items) > 0 and len(weights) == len(names)
    if not is_in_pairs or None in weights or not all(map(_is_source_name, names)):
        raise ValueError(
            "expected a source, a list of sources, or weight and source in turn, "
            f"as in [1, wiki, 2, news.jsonl, 3, ./2024], where a number is a weight; got {blend!r}"
        )
    if any(weight is not None and weight <= 0 for weight in weights):
        raise ValueError(f"every weight must be above 0; got {blend!r}")
    return [BlendEntry(name, weight) for name, weight in zip(names, weights, strict=True)]


def _is_nonblank_text(item: Any) -> bool:
    return isinstance(item, str) and bool(item.strip())


def _is_source_name(item: Any) -> bool:
    """Return whether an item of a longer blend names a source, and is not a weight."""
    return _is_nonblank_text(item) and _parse_number(item) is None


def parse_split(split: str) -> list[Fraction]:
    """Return the three shares of training, validation and test data, which sum to 1.

    `split` has one to three relative weights. Raise `ValueError` if it does not.
    """
    numbers = [_parse_number(text) for text in re.split(r"\s*[,;/]\s*|\s+", split.strip())]
    weights = [number for number in numbers if number is not None and number >= 0]
    if len(weights) != len(numbers) or len(weights) > 3 or weights[0] == 0:
        raise ValueError(
            "expected the shares of training, validation and test data, the first above 0, "
            f'as in "980,10,10"; got {split!r}'
        )
    weights += [Fraction(0)] * (3 - len(weights))
    total = sum(weights)
    return [weight / total for weight in weights]


def _parse_number(item: Any) -> Fraction | None:
    """Return a finite number as an exact decimal fraction, or None for anything else."""
    try:
        value = float(str(item))
    except ValueError:
        return None
    return Fraction(str(value)) if math.isfinite(value) else None
