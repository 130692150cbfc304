"""CoNLL and CoNLL-U: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import BinaryIO

from megalm.data.readers.columns import plain
from megalm.data.readers.lines import check_line, is_blank, read_lines
from megalm.data.readers.record import ReadOptions, Record, Reject, Row

WORDS, TAGS = "tokens", "tags"
_CONLL_U = ["id", WORDS, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_HEADINGS = ("token", "tokens", "word", "words", "form")
_TAG_HEADING = re.compile("tag|label|class|ner|entity|pos|chunk|bio|iob", re.IGNORECASE)
_TAG = re.compile(r"[A-Z0-9_]+(-.+)?")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes
_LINES_LOOKED_AT = 200


class Sentence(Row):
    """Its fields are its columns. Only a header or CoNLL-U gives them names of their own."""


@dataclass(frozen=True)
class _Columns:
    separator: str | None
    names: list[str]
    header: list[str]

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


def looks_like_conll(start: str) -> bool:
    """For a file whose name does not say: short lines of one width, in groups."""
    lines = start.removeprefix("\ufeff").removesuffix("\n").split("\n")[:_LINES_LOOKED_AT]
    columns = _columns_of(lines)
    rows = [cells for line in lines if line.strip() and (cells := columns.cells(line))]
    fitting = [row for row in rows if len(row) == len(columns.names)]
    if not any(map(is_blank, lines)) or len(fitting) <= 0.9 * len(rows):
        return False
    is_table = any(plain(cell) in ("text", "smiles", "sentence") for cell in rows[0])
    if (is_table and not columns.header) or rows[0][0].startswith(('{"', "[{")):
        return False
    at, ends = columns.names.index(WORDS), [row[-1] for row in fitting]
    if columns.separator:
        return sum(" " not in row[at] for row in fitting) > 0.9 * len(fitting)
    return len(columns.names) == 1 or 4 * len({*ends}) < len(ends) or all(map(_TAG.fullmatch, ends))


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
        return _Columns(separator, _CONLL_U, [])
    first, at = rows[0], int(is_numbered)
    is_header = first[at].lower() in _HEADINGS and _TAG_HEADING.search(first[-1])
    header = first if is_header and all(row[-1] != first[-1] for row in rows[1:]) else []
    names = [*header] or [*map(str, range(1, width)), TAGS]
    names[at] = WORDS
    return _Columns(separator, names, header)


def _split(line: str, separator: str | None) -> list[str]:
    return [cell.strip() for cell in line.strip().split(separator)]
