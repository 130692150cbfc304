"""CoNLL and CoNLL-U: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import BinaryIO

from megalm.data.readers.lines import check_line, is_blank, read_lines
from megalm.data.readers.record import ReadOptions, Record, Reject, Row

WORDS, TAGS = "tokens", "tags"
_CONLL_U = ["id", WORDS, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_HEADINGS = ("token", "tokens", "word", "words", "form")
TAG_HEADING = re.compile("tag|label|class|ner|entity|pos|chunk|bio|iob", re.IGNORECASE)
SPAN_TAG = re.compile("O|[BIESLU]-.+")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes
_LINES_LOOKED_AT = 200


class Sentence(Row):
    """Its fields are its columns. Only a header or CoNLL-U gives them names of their own."""


@dataclass(frozen=True)
class _Columns:
    separator: str | None
    names: list[str]
    header: list[str]
    is_evident: bool

    def cells(self, line: str) -> list[str] | None:
        """None for a line that holds no word. `#` may also be a word."""
        cells = _split(line, self.separator)
        is_remark = line.startswith("# ") and (self.separator or len(cells) != len(self.names))
        is_part = self.names == _CONLL_U and _NO_WORD.fullmatch(cells[0])
        is_mark = cells[0] == "-DOCSTART-" or cells == self.header
        return None if is_remark or is_part or is_mark else cells


def read_conll(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """A document is a sentence's words, with spaces between them."""
    lines = read_lines(stream, options)
    head = list(islice(lines, _LINES_LOOKED_AT))
    columns, numbered = _columns_of(head), enumerate(chain(head, lines), start=1)
    for is_gap, run in groupby(numbered, key=lambda pair: is_blank(pair[1])):
        if not is_gap and (sentence := _sentence(list(run), columns, options)):
            yield sentence


def has_the_shape(start: str) -> bool:
    """Of a file whose name does not say: groups of lines of one width, each with a single word."""
    lines = _first_lines(start)
    columns, groups = _columns_of(lines), sum(not gap for gap, _ in groupby(lines, key=is_blank))
    rows = [cells for line in lines if line.strip() and (cells := columns.cells(line))]
    at, width = columns.names.index(WORDS), len(columns.names)
    fitting = sum(len(row) == width and " " not in row[at] for row in rows)
    return 1 < groups <= len(rows) / 2 and fitting > 0.9 * len(rows)


def is_evident(start: str) -> bool:
    """Whether its header or its tags show that such a file is CoNLL."""
    return _columns_of(_first_lines(start)).is_evident


def _first_lines(start: str) -> list[str]:
    return start.removeprefix("\ufeff").split("\n")[:_LINES_LOOKED_AT]


def _sentence(
    lines: list[tuple[int, str]], columns: _Columns, options: ReadOptions
) -> Record | None:
    rows, width, first = [], len(columns.names), 0
    for number, line in lines:
        try:
            check_line(line, options)
            if cells := columns.cells(line):
                if len(cells) != width:
                    raise ValueError(f"it has {len(cells)} column(s), and most lines have {width}")
                rows.append(cells)
                first = first or number
        except ValueError as error:
            return Reject(number, str(error), "".join(line for _, line in lines))
    if not rows:
        return None
    fields = dict(zip(columns.names, map(list, zip(*rows, strict=True)), strict=True))
    if options.gives_rows:
        return Sentence([fields[WORDS]], fields, first)
    return [" ".join(fields[WORDS])] * len(options.keys)


def _columns_of(head: list[str]) -> _Columns:
    lines = [line for line in head if line.strip() and not line.startswith(("# ", "-DOCSTART-"))]
    separator = "\t" if 2 * sum("\t" in line.strip() for line in lines) > len(lines) else None
    rows = [_split(line, separator) for line in lines] or [[""]]
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    rows = [row for row in rows if len(row) == width]
    is_numbered = width > 1 and all(re.fullmatch(r"[\d.-]+", row[0]) for row in rows[1:] or rows)
    if is_numbered and width == len(_CONLL_U):
        return _Columns(separator, _CONLL_U, [], True)
    first, names = rows[0], [*map(str, range(1, width + 1))]
    headings = [at for at, cell in enumerate(first) if cell.lower() in _HEADINGS]
    if headings and TAG_HEADING.search(first[-1]) and first[-1] not in (r[-1] for r in rows[1:]):
        names = [*first]
        names[headings[0]] = WORDS
        return _Columns(separator, names, first, True)
    spans = [at for at in range(1, width) if _are_spans([row[at] for row in rows])]
    # Numbered files have the outer entities before the nested ones, and others the chunks first.
    names[spans[0 if is_numbered else -1] if spans else -1] = TAGS
    names[int(is_numbered)] = WORDS
    return _Columns(separator, names, [], bool(spans))


def _are_spans(tags: list[str]) -> bool:
    return bool(SPAN_TAG.fullmatch(tags[0])) and (
        sum(bool(SPAN_TAG.fullmatch(tag)) for tag in tags) > 0.9 * len(tags)
    )


def _split(line: str, separator: str | None) -> list[str]:
    return [cell.strip() for cell in line.strip().split(separator)]
