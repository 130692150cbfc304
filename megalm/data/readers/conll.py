"""Reading CoNLL and CoNLL-U: a word and its tags on each line, and a blank line after a sentence.

Most such files have no header, so the separator and the columns' meanings are detected from the
first lines. A span tag is one that marks a word's position in an entity, such as `O` or `B-PER`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import BinaryIO

from megalm.data.readers.lines import BOM, check_line, is_blank, read_lines
from megalm.data.readers.record import ReadOptions, Record, Reject, Row

# The names that the column of words gets, and that of tags if the file gives it none.
WORDS = "tokens"
TAGS = "tags"
_CONLL_U_NAMES = ["id", WORDS, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]

# What a header may call the column of words, and the other columns.
_WORD_HEADINGS = ("token", "tokens", "word", "words", "form")
_OTHER_HEADING = re.compile(  # but not a value such as B-ENTITY or Degree=Pos
    "(?![BI]-)[^=]*(tag|label|class|ner|entity|pos|chunk|bio|iob|lemma|feats|deprel|coref)[^=]*",
    re.IGNORECASE,
)
_COLUMNS_DECLARATION = "# global.columns ="  # CoNLL-U Plus begins with this

# O, or a word's position in an entity, with the entity's type after it, before it or not at all.
SPAN_TAG = re.compile(
    r"O|(?P<position>[BIESLUMW])(?:[-_](?P<type>.+))?|(?P<type_first>.+)[-_](?P<suffix>[BIESLUMW])",
    re.IGNORECASE,
)
_WORD_NUMBER = re.compile(r"[\d.-]+")
_NON_WORD_NUMBER = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes have these
_METADATA_COMMENT = re.compile(r"#+ *\w[\w.: -]* =( |$)")  # as in `# sent_id = 7`
_SPACES_OR_TABS = re.compile("[ \t]+")
# Tags that a file may give only to `#` and to hashtags, as the Penn Treebank does with `#`.
_HASH_TAGS = ("#", "HT", "HASH", "HASHTAG", "SYM", "X")

_HEAD_LINES = 200  # how many lines, other than comments, are looked at to detect the columns
_MAX_HEAD_LINES_WITH_COMMENTS = 20_000
_MAX_KNOWN_TAGS = 10_000  # bounds the memory, as the last column may hold any text
_MIN_ROWS_TO_DETECT_IDS = 20
_MIN_NAME_REPEAT_SHARE = 0.7  # of a column's cells equal the next one, if it holds documents' names
_NEARLY_ALL = 0.9  # the share of rows that must fit a rule; the rest may be faulty


class Sentence(Row):
    """A sentence, whose fields are its columns, each with a value for every word.

    A column's name is its number, counted from 1, unless it is `WORDS` or `TAGS`, or a header or
    CoNLL-U names it.
    """


@dataclass(frozen=True)
class _ConllLayout:
    """The columns of a CoNLL file, and the rules that tell its words from its comments."""

    separator: str | None  # a tab, or None for any white space
    names: list[str]
    first_rows: list[list[str]]  # the cells of the first words
    has_header_or_tags: bool  # whether a header, span tags or CoNLL-U's columns prove it is CoNLL
    header: list[str] = field(default_factory=list)  # its cells as they are written, if it has one
    lacks_words: bool = False  # whether the usual column of words holds something else

    @cached_property
    def is_numbered(self) -> bool:
        """Whether the first column numbers the words, so that no word's line begins with `#`."""
        numbered_rows = [row for row in self.first_rows if row[0].isdigit()]
        return self.names[0] != WORDS and len(numbered_rows) > len(self.first_rows) / 2

    @cached_property
    def _known_tags(self) -> set[str]:
        """The values that the last column has had. `word_cells` adds to them as it reads."""
        return {*_HASH_TAGS, *(row[-1] for row in self.first_rows)}

    @cached_property
    def _span_tag_columns(self) -> list[int]:
        return _find_span_tag_columns(self.first_rows)

    def word_cells(self, line: str, *, is_above_words: bool) -> list[str] | None:
        """Return the cells of a word's line, or None for a line that holds no word.

        `is_above_words` says that the sentence has had no word yet. Raise `ValueError` if the line
        could be either a word or a comment.
        """
        cells = _split_line(line, self.separator)
        if cells[0] == "-DOCSTART-" or cells == self.header:
            return None
        if self.is_numbered and _NON_WORD_NUMBER.fullmatch(cells[0]):
            return None
        if line.startswith("#"):
            return None if self._is_comment(line, cells, is_above_words) else cells
        if self.separator is None and len(self._known_tags) < _MAX_KNOWN_TAGS:
            self._known_tags.add(cells[-1])
        return cells

    def check_word_cells(self, cells: list[str]) -> None:
        """Raise `ValueError` if the file has no column of words, or the line has another width."""
        if self.lacks_words:
            raise ValueError(
                f"column {self.names.index(WORDS) + 1} holds numbers or a document's name, and no "
                "words. Begin the file with a line that names each column, and call that of the "
                "words `word`"
            )
        width = len(self.names)
        if len(cells) != width:
            raise ValueError(f"it has {len(cells)} column(s), and most lines have {width}")

    def _is_comment(self, line: str, cells: list[str], is_above_words: bool) -> bool:
        """Return whether a line that begins with `#` is a comment, and not `#` or a hashtag.

        Raise `ValueError` if it could be either. `is_above_words` says that the sentence has had no
        word yet, which is where comments usually stand.
        """
        if self.is_numbered or _METADATA_COMMENT.match(line) or cells[0].startswith("# "):
            return True
        if self.names[0] == TAGS:  # every word's line begins with a tag
            return True
        has_known_tag = len(cells) > 1 and cells[-1] in self._known_tags
        if len(cells) != len(self.names):  # it is a comment, or a word that lacks a column
            return not has_known_tag and (is_above_words or line.startswith("# "))
        # The line has the file's number of columns. Only between spaces can that be by chance.
        if self.separator or len(cells) == 1 or has_known_tag:
            return False

        # It ends in a tag that no word has had, so only span tags can still decide.
        if self._span_tag_columns:
            if all(SPAN_TAG.fullmatch(cells[column]) for column in self._span_tag_columns):
                return False
            may_be_entity_type = len(cells) == 2 and cells[-1].isupper()  # such as PER
            if not may_be_entity_type and (is_above_words or cells[0] == "#"):
                return True
        raise ValueError(
            f"it could be a comment or the word {cells[0]}. Write comments as "
            "`# key = value`, or put tabs between the columns"
        )


def read_conll(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each sentence, or a `Reject` if one of its lines is bad.

    A good record has the words, joined by spaces, once for each of `options.keys`. With
    `options.gives_rows`, which fine-tuning sets, it is a `Sentence` that has every column.
    """
    lines = read_lines(stream, options)
    head = _take_head(lines)
    layout = _detect_layout(head)
    numbered_lines = enumerate(chain(head, lines), start=1)
    for is_gap, group in groupby(numbered_lines, key=lambda numbered: is_blank(numbered[1])):
        if is_gap:
            continue
        sentence = _parse_sentence(list(group), layout, options)
        if sentence is not None:
            yield sentence


def _take_head(lines: Iterator[str]) -> list[str]:
    """Take and return the first lines, until `_HEAD_LINES` of them do not begin with `#`.

    At most `_MAX_HEAD_LINES_WITH_COMMENTS` lines are taken in all.
    """
    head = []
    counted_lines = 0
    for line in lines:
        head.append(line)
        if not line.startswith("#"):
            counted_lines += 1
        if counted_lines == _HEAD_LINES or len(head) == _MAX_HEAD_LINES_WITH_COMMENTS:
            break
    return head


def _parse_sentence(
    lines: list[tuple[int, str]], layout: _ConllLayout, options: ReadOptions
) -> Record | None:
    """Return the record of a run of (line number, line), or None if the lines hold no word.

    If a line is bad, the record is a `Reject` of the whole sentence.
    """
    rows: list[list[str]] = []
    first_word_number = 0
    for number, line in lines:
        try:
            check_line(line, options)
            cells = layout.word_cells(line, is_above_words=not rows)
            if not cells:
                continue
            layout.check_word_cells(cells)
        except ValueError as error:
            return Reject(number, str(error), "".join(text for _, text in lines))
        if not rows:
            first_word_number = number
        rows.append(cells)
    if not rows:
        return None

    columns = [list(column) for column in zip(*rows, strict=True)]
    fields = dict(zip(layout.names, columns, strict=True))
    if options.gives_rows:
        return Sentence([fields[WORDS]], fields, first_word_number)
    return [" ".join(fields[WORDS])] * len(options.keys)


# Recognizing CoNLL in a file whose name does not say so


def has_conll_layout(head: str) -> bool:
    """Return whether a file's beginning, `head`, has sentences with one word on each line.

    Nearly all lines must have the same number of columns, and no space in the column of words.
    """
    lines = _first_lines(head)
    layout = _detect_layout(lines)
    groups = [list(group) for _, group in groupby(lines, key=is_blank)]
    sentences = [group for group in groups if _word_lines(group)]
    rows = [row for row in _word_rows(lines, layout.separator) if row != layout.header]
    word_column = layout.names.index(WORDS)
    good_rows = [
        row for row in rows if len(row) == len(layout.names) and " " not in row[word_column]
    ]
    # There must be several sentences, with two or more words on average.
    has_sentences = 1 < len(sentences) <= len(rows) / 2
    return has_sentences and len(good_rows) > _NEARLY_ALL * len(rows)


def has_conll_header_or_tags(head: str) -> bool:
    """Return whether a header or tags in a file's beginning, `head`, prove the file is CoNLL.

    This is for a file that has passed `has_conll_layout`.
    """
    return _detect_layout(_first_lines(head)).has_header_or_tags


def _first_lines(head: str) -> list[str]:
    return head.removeprefix(BOM).split("\n")[:_HEAD_LINES]


# Detecting the columns


def _detect_layout(head: list[str]) -> _ConllLayout:
    """Return the layout that a file's first lines show."""
    separator = _detect_separator(head)
    rows = _rows_of_usual_width(head, separator)
    width = len(rows[0])

    if head and head[0].startswith(_COLUMNS_DECLARATION):
        declared_names = head[0].removeprefix(_COLUMNS_DECLARATION).lower().split()
        if "form" in declared_names:
            names = [WORDS if name == "form" else name for name in declared_names]
            return _ConllLayout(separator, names, rows, has_header_or_tags=True)

    rows_below_header = rows[1:] if len(rows) > 1 else rows  # the first row may be a header
    is_numbered = width > 1 and all(_WORD_NUMBER.fullmatch(row[0]) for row in rows_below_header)
    may_be_conll_u = is_numbered and width == len(_CONLL_U_NAMES)

    first_row = rows[0]
    word_columns = [index for index, cell in enumerate(first_row) if cell.lower() in _WORD_HEADINGS]
    is_numbered_word = is_numbered and bool(_WORD_NUMBER.fullmatch(first_row[0]))
    if word_columns and not is_numbered_word and _names_other_columns(first_row, rows[1:]):
        names = list(first_row)
        names[word_columns[0]] = WORDS
        if may_be_conll_u and [name.lower() for name in names[1:4]] == _CONLL_U_NAMES[1:4]:
            names = _CONLL_U_NAMES
        return _ConllLayout(separator, names, rows[1:], has_header_or_tags=True, header=first_row)

    if may_be_conll_u:
        return _ConllLayout(separator, _CONLL_U_NAMES, rows, has_header_or_tags=True)
    return _guess_unnamed_columns(rows, separator, is_numbered=is_numbered)


def _guess_unnamed_columns(
    rows: list[list[str]], separator: str | None, *, is_numbered: bool
) -> _ConllLayout:
    """Return the layout of a file that has no header and is not CoNLL-U."""
    width = len(rows[0])
    span_tag_columns = _find_span_tag_columns(rows)
    if width == 2 and not span_tag_columns and _has_tags_first(rows):
        return _ConllLayout(separator, [TAGS, WORDS], rows, has_header_or_tags=True)

    if not span_tag_columns:
        tag_column = width - 1
    elif is_numbered:
        tag_column = span_tag_columns[0]  # the outer entities; nested ones are in later columns
    else:
        tag_column = span_tag_columns[-1]  # the entities; phrase chunks are in an earlier column
    word_column = 1 if is_numbered else 0
    names = [str(number) for number in range(1, width + 1)]
    names[tag_column] = TAGS
    names[word_column] = WORDS
    return _ConllLayout(
        separator,
        names,
        rows,
        has_header_or_tags=bool(span_tag_columns),
        lacks_words=width > 2 and _are_ids([row[word_column] for row in rows]),
    )


def _detect_separator(head: list[str]) -> str | None:
    """Return a tab if most lines of words have one, or else None, which means any white space."""
    lines = _word_lines(head)
    lines_with_tab = [line for line in lines if "\t" in line.strip()]
    return "\t" if len(lines_with_tab) > len(lines) / 2 else None


def _rows_of_usual_width(head: list[str], separator: str | None) -> list[list[str]]:
    """Return the rows that have the commonest number of cells, or `[[""]]` if there are no rows."""
    rows = _word_rows(head, separator)
    if not rows:
        return [[""]]
    width, _ = Counter(map(len, rows)).most_common(1)[0]
    return [row for row in rows if len(row) == width]


def _are_ids(cells: list[str]) -> bool:
    """Return whether a column holds no words, but offsets or the name of each word's document.

    WebAnno's files have offsets in their second column, and OntoNotes' have names in their first.
    """
    if len(cells) < _MIN_ROWS_TO_DETECT_IDS:
        return False
    repeats = sum(cell == following for cell, following in pairwise(cells))
    return repeats > _MIN_NAME_REPEAT_SHARE * len(cells) or all(map(_WORD_NUMBER.fullmatch, cells))


def _names_other_columns(first_row: list[str], other_rows: list[list[str]]) -> bool:
    """Return whether the first row has a column's name where a word's row has a tag or an id."""
    for index, cell in enumerate(first_row):
        cells_below = [row[index] for row in other_rows]
        if cell in cells_below or _WORD_NUMBER.fullmatch(cell):
            continue
        if _OTHER_HEADING.fullmatch(cell) or (index == 0 and _are_ids(cells_below)):
            return True
    span_tag_columns = _find_span_tag_columns(other_rows)
    return any(not SPAN_TAG.fullmatch(first_row[column]) for column in span_tag_columns)


def _has_tags_first(rows: list[list[str]]) -> bool:
    """Return whether the first of two columns has the tags, as in MIT's movie corpus.

    That shows in tags such as `B-PER`, or, under any spelling, in `O` for half of the words.
    """
    first_cells = Counter(row[0] for row in rows)
    has_entities = any(cell.startswith(("B-", "I-")) for cell in first_cells)
    if has_entities and all(map(SPAN_TAG.fullmatch, first_cells)):
        return True
    second_cells = {row[1] for row in rows}
    return 2 * first_cells["O"] >= len(rows) and len(first_cells) < len(second_cells)


def _find_span_tag_columns(rows: list[list[str]]) -> list[int]:
    """Return the columns after the first that begin with a span tag and have little else."""
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        are_tags = [bool(SPAN_TAG.fullmatch(cell)) for cell in cells]
        if index > 0 and are_tags[0] and are_tags.count(True) > _NEARLY_ALL * len(cells):
            columns.append(index)
    return columns


def _word_lines(lines: list[str]) -> list[str]:
    """Return the lines that are not blank, and cannot be comments or `-DOCSTART-`."""
    return [line for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]


def _word_rows(lines: list[str], separator: str | None) -> list[list[str]]:
    """Return the cells of each of the `_word_lines`."""
    return [_split_line(line, separator) for line in _word_lines(lines)]


def _split_line(line: str, separator: str | None) -> list[str]:
    """Return a line's cells. A no-break or an ideographic space is a word, or belongs to one."""
    line = line.rstrip().lstrip(" \t")
    if separator is None and not line.isascii() and _SPACES_OR_TABS.search(line):
        cells = _SPACES_OR_TABS.split(line)  # `str.split` would split at those other spaces too
    else:
        cells = line.split(separator)
    return [cell if cell.isspace() else cell.strip() for cell in cells]
