"""From a column of labels to a task: classes, numbers, or a tag for each word."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any

from megalm.data.readers import conll
from megalm.data.readers.columns import candidates, listed
from megalm.downstream.examples import Example, Examples, Tally, as_list
from megalm.errors import UserError

log = logging.getLogger(__name__)

CLASSIFY, REGRESS, TAG = TASKS = "classify", "regress", "tag"
_EVIDENT = ("label", "labels", conll.TAGS, "ner_tags", "upos")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_ANY_TAGS = re.compile(r"^(tags?|labels?)$|ner|entit|bio|iob", re.IGNORECASE)
_AMOUNT = re.compile(r"[<>~=\s$€£]*[-+]?[\d.,]+\s*\D{0,6}")  # with a unit or a bound
_FEW_CLASSES = 20


@dataclass(frozen=True)
class Labelled:
    example: Example
    label: Any


@dataclass(frozen=True)
class Task:
    kind: str
    classes: list[Any]  # as the records spell them; none for a regression
    targets: list[Any]  # of each record: a class's place, a number, or a place for each word


def labelled(
    examples: Examples, name: str | None, keeps_na: bool = False
) -> tuple[list[Labelled], int]:
    """The records that have a text and a label, and the count of the others."""
    missing = ("",) if keeps_na else _MISSING
    unlabelled = Tally(
        f"have no label ({'' if keeps_na else 'NA, '}empty or null), and are left out"
    )
    empty, found = Tally("have an empty text, and are left out"), list[Labelled]()
    names, column = dict[str, None](), None
    for example in examples:
        if not example.row.fields.keys() <= names.keys():
            names |= dict.fromkeys(example.row.fields)
            column = _column([*names], name, example)
        label = None if column is None else _label(example, column)
        if label in (None, []) or str(label).strip().lower() in missing:
            unlabelled.add(example.place)
        elif not example.text.strip():
            empty.add(example.place)
        else:
            found.append(Labelled(_slimmed(example), label))
    if column is None:
        wanted = f'column "{name}"' if name else "evident column of labels"
        raise UserError(
            f"{examples.name} has no {wanted} among {listed([*names])}. Name the right one with "
            "--label. If it is a CoNLL file, add --format conll."
        )
    unlabelled.report()
    empty.report()
    if not found:
        raise UserError(f'{examples.name} has no record with both a text and a "{column}".')
    if all(own.label in (own.example.text, own.example.row[0]) for own in found):
        raise UserError(f'"{column}" is the text itself. Name the labels with --label.')
    return found, unlabelled.count + empty.count


def task_of(records: Sequence[Labelled], kind: str | None) -> Task:
    if kind == TAG or (kind is None and _are_tags(records)):
        return _tagging(records)
    for own in records:
        if isinstance(own.label, list | dict | bytes) or as_list(own.label):
            raise _error(own, "is not one class or number. A record can have only one label")
    numbers = _numbers(records)
    if (kind or _kind(records, numbers)) == CLASSIFY:
        return _classification(records, numbers)
    for own, number in zip(records, numbers, strict=True):
        if number is None:
            raise _error(own, "is no number. Mend it, or empty it to leave the record out")
    commas = [own for own in records if "," in str(own.label)]
    if commas and all(_THOUSANDS.fullmatch(own.label.strip()) for own in commas):
        raise _error(commas[0], "could have a decimal or a thousands comma. Write it without one")
    if len(set(numbers)) < 2:
        raise _error(records[0], "is that of every record, so there is nothing to learn")
    return Task(REGRESS, [], numbers)


def _column(names: list[str], name: str | None, example: Example) -> str | None:
    keys = [name] if name else _EVIDENT
    found = next(filter(None, ([names[at] for at in candidates(names, key)] for key in keys)), [])
    if len(found) > 1 or (found and f"{found[0]}.1" in names):
        raise UserError(f'{example.file} has several columns named "{found[0]}". Rename one.')
    if found or not isinstance(example.row, conll.Sentence):
        return found[0] if found else None
    if name and name.isdigit():
        return dict(enumerate(names, start=1)).get(int(name))
    others = [own for own in names if own != conll.WORDS]
    if conll.TAGS in names:  # the file names no column
        return conll.TAGS if len(others) == 1 or _ANY_TAGS.search(name or "") else None
    return others[0] if len(others) == 1 and not name else None


def _slimmed(example: Example) -> Example:
    """All records are held at once, and a table may have hundreds of columns."""
    words = example.words
    example.row.fields = {conll.WORDS: words} if words != example.text.split() else {}
    return example


def _label(example: Example, column: str) -> Any:
    """`datasets` stores a class as its number, and no class as -1."""
    label = example.field(column)
    if (names := example.row.class_names.get(column)) is None:
        return None if isinstance(label, float) and math.isnan(label) else label
    name_of = dict(enumerate(names)).get
    return list(map(name_of, label)) if isinstance(label, list) else name_of(label)


def _are_tags(records: Sequence[Labelled]) -> bool:
    """Lists, or tags between spaces: as many as the record has words."""
    if any(as_list(own.label) for own in records):
        return True
    counts = [(len(str(own.label).split()), len(own.example.words)) for own in records]
    fitting = [tags for tags, words in counts if tags == words]
    return len(set(fitting)) > 1 and len(fitting) > 0.9 * len(records)


def _tagging(records: Sequence[Labelled]) -> Task:
    tags = [as_list(own.label) or str(own.label).split() for own in records]
    for own, its in zip(records, tags, strict=True):
        if len(its) != (words := len(own.example.words)):
            raise _error(
                own,
                f"has {len(its)} tag(s) for {words} word(s). Tagging needs one for each word, and "
                "a classified record can have only one label",
            )
        if not all(isinstance(tag, str | int) and tag != "" for tag in its):
            raise _error(own, "lacks a word's tag")
    spellings = {str(tag): tag for its in tags for tag in its}
    if len(spellings) < 2:
        raise _error(records[0], "has the only tag that there is. Is --label the right column?")
    odd = {name for name in spellings if not conll.SPAN_TAG.fullmatch(name)}
    if len(odd) <= len(spellings) / 2 and any(name[:2] in ("B-", "I-") for name in spellings):
        for own, its in zip(records, tags, strict=True):
            if strays := odd.intersection(map(str, its)):
                raise _error(own, f"has {min(strays)!r} among tags of the form O, B-X and I-X")
    places = {name: at for at, name in enumerate(sorted(spellings))}
    classes = [spellings[name] for name in places]
    targets = [[places[str(tag)] for tag in its] for its in tags]
    _log_counts("tags", classes, chain(*targets))
    return Task(TAG, classes, targets)


def _numbers(records: Sequence[Labelled]) -> list[float | None]:
    """Spreadsheets of many languages write a decimal comma, and some a true minus sign."""

    def number(label: Any) -> float | None:
        is_written = isinstance(label, str | int | float | Decimal)
        text = str(label).strip().replace("\u2212", "-") if is_written else ""
        value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.inf
        return value if math.isfinite(value) else None

    return [number(own.label) for own in records]


def _kind(records: Sequence[Labelled], numbers: list[float | None]) -> str:
    values = {number for number in numbers if number is not None}
    if None in numbers:
        if len(values) > 2:
            odd = records[numbers.index(None)]
            raise _error(odd, "is no number, unlike others. Mend it, or add --task classify")
        spellings = {str(own.label).strip() for own in records}
        if sum(bool(_AMOUNT.fullmatch(own)) for own in spellings) > _FEW_CLASSES / 2:
            odd = records[numbers.index(None)]
            raise _error(odd, "looks like an amount. Keep only its number, or add --task classify")
        if len(spellings) > max(_FEW_CLASSES, 0.8 * len(records)):
            cause = "is one of nearly as many as there are records. Check --label, or add --task"
            raise _error(records[0], cause)
        return CLASSIFY
    if any(value % 1 for value in values) or len(values) > max(_FEW_CLASSES, len(records) / 2):
        return REGRESS
    if len(values) > 2:
        raise UserError(
            f"The labels are {len(values)} whole numbers from {min(values):g} to {max(values):g}, "
            "which could be classes or amounts. Add --task classify or --task regress."
        )
    return CLASSIFY


def _classification(records: Sequence[Labelled], numbers: list[float | None]) -> Task:
    """`1` and `1.0` are one class. `CO` and `Co` may be one or two."""
    are_whole = all(number is not None and not number % 1 for number in numbers)
    keys: list[Any] = numbers if are_whole else [str(own.label).strip() for own in records]
    firsts: dict[Any, Labelled] = {}
    for key, own in zip(keys, records, strict=True):
        firsts.setdefault(key, own)
    folded: dict[str, Labelled] = {}
    for key, own in firsts.items():
        if (other := folded.setdefault(str(key).casefold(), own)) is not own:
            raise _error(
                own,
                f"differs only in letter case from {other.label!r} in {other.example.place}. Spell "
                "them alike, or further apart if they are two classes",
            )
    if len(firsts) < 2:
        raise _error(records[0], "is that of every record, so there is nothing to learn")
    places = {key: at for at, key in enumerate(sorted(firsts))}
    labels = (firsts[key].label for key in places)
    classes = [own if isinstance(own, int | float) else str(own).strip() for own in labels]
    targets = [places[key] for key in keys]
    _log_counts("classes", classes, targets)
    return Task(CLASSIFY, classes, targets)


def _log_counts(noun: str, classes: list[Any], targets: Iterable[int]) -> None:
    counts = ", ".join(f"{classes[at]} ({n:,})" for at, n in Counter(targets).most_common(10))
    log.info("%d %s: %s%s", len(classes), noun, counts, ", ..." * (len(classes) > 10))


def _error(own: Labelled, cause: str) -> UserError:
    return UserError(f"{own.example.place}: the label {own.label!r:.60} {cause}.")
