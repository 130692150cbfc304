"""Reading SMILES files, which have a molecule on each line, written as text such as `CC(=O)O`.

A file may have a header, which names its columns, and titles, which are free text above that. A bad
line gives a `Reject`. With `options.gives_rows`, which fine-tuning sets, a good one gives a `Row`
that has all of its columns.
"""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import BinaryIO

from megalm.data.readers.columns import candidate_columns, cells_by_name, find_columns
from megalm.data.readers.lines import check_line, read_lines
from megalm.data.readers.record import BlankLine, ReadOptions, Record, Reject, Row

_HEAD_LINES = 20  # the header is among this many lines with content
_NOT_MOLECULES = ("", "n/a", "na", "nan", "none", "null", "smiles")
_WORD = re.compile(r"""[^\s,;|"']+""")  # the text between separators and quotes
_ATOM = r"\[[^\]]+\]|Br|Cl|[BCNOSPFIbcnosp*]"
_MOLECULE = re.compile(rf"(?:{_ATOM}|[(>])(?:{_ATOM}|[-+().=#$:/\\~@?<>%0-9])*+")


@dataclass(frozen=True)
class _SmilesLayout:
    """The layout of a SMILES file. The defaults describe one that has no header."""

    header_lines: int = 0  # the lines with content up to and including the header
    separator: str | None = None  # None stands for any white space
    column: int = 0  # the one with the molecules
    names: list[str] = field(default_factory=list)

    def molecule_in(self, line: str) -> str:
        """Return the first word in the line's column of molecules, or "" if there is none."""
        cells = line.split(self.separator) if self.column > 0 else [line]
        if self.column >= len(cells):
            return ""
        match = _WORD.search(cells[self.column])
        return match[0] if match else ""

    def has_molecule(self, line: str) -> bool:
        """Return whether the line's column of molecules holds something that could be SMILES."""
        return bool(_MOLECULE.fullmatch(self.molecule_in(line)))

    def fields(self, line: str, molecule: str) -> dict[str, str]:
        """Return the line's cells by the header's names.

        Unless the header has several, all that follows the molecule is one field called `name`.
        """
        if len(self.names) > 1:
            cells = line.split(self.separator, len(self.names) - 1)
            return cells_by_name(self.names, [cell.strip(' "\n') for cell in cells])
        column_name = self.names[0] if self.names else "smiles"
        fields = {column_name: molecule}
        molecule_name = line.partition(molecule)[2].strip(' \t\n,;|"')
        if molecule_name:
            fields["name"] = molecule_name
        return fields


def read_smiles(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """Yield a record with the molecule of each line, or a `Reject` if the line has none.

    The molecule is the line's first word, unless a header names another column. The header, titles,
    `#` comments and blank lines are skipped. With `options.gives_rows`, a blank line between the
    others gives a `BlankLine`.
    """
    all_lines = enumerate(read_lines(stream, options), start=1)
    lines = ((number, line) for number, line in all_lines if _WORD.search(line))
    head = list(islice(lines, _HEAD_LINES))
    layout = _detect_layout([line for _, line in head], options)
    previous_number = 0
    if layout.header_lines:
        yield from _reject_molecules_in_titles(head[: layout.header_lines - 1])
        previous_number, _ = head[layout.header_lines - 1]

    has_seen_molecule = False
    for number, line in chain(head[layout.header_lines :], lines):
        if options.gives_rows:
            yield from map(BlankLine, range(previous_number + 1, number))
        previous_number = number
        try:
            check_line(line, options)
            if line.startswith("#"):
                continue
            molecule = layout.molecule_in(line)
            # Up to the first molecule, a line could be a title. After that, it is left to the
            # tokenizer to report any character that is no SMILES.
            is_title = not has_seen_molecule and not _MOLECULE.fullmatch(molecule)
            if is_title or molecule.lower() in _NOT_MOLECULES:
                raise ValueError(f"expected a SMILES string; got {molecule!r:.60}")
            if options.gives_rows:
                yield Row([molecule], layout.fields(line, molecule), number)
            else:
                yield [molecule] * len(options.keys)
            has_seen_molecule = True
        except ValueError as error:
            yield Reject(number, str(error), line.removesuffix("\n"))


def split_header(line: str) -> tuple[str | None, list[str]]:
    """Return a header's separator, where None stands for any white space, and its names."""
    separator = next((character for character in "\t,;|" if character in line), None)
    cells = line.lstrip("# ").split(separator)
    return separator, [cell.strip("\"'# \n") for cell in cells]


def are_mostly_molecules(lines: list[str]) -> bool:
    """Return whether over half of the lines with content are one word or begin with a molecule."""
    rows = [line for line in lines if line.strip() and not line.startswith("#")]
    layout = _SmilesLayout()
    molecules = [row for row in rows if len(row.split()) == 1 or layout.has_molecule(row)]
    return 2 * len(molecules) > len(rows) or not rows


def _detect_layout(lines: list[str], options: ReadOptions) -> _SmilesLayout:
    """Return the layout that the first lines show, which is the default if none is a header.

    A title may hold the word SMILES too. So the header is the last line that names the column of
    molecules and has a molecule below it, or else the first line that names that column.
    """
    layout = _SmilesLayout()
    molecules_without_header = _count_molecules(layout, lines)
    # "C" is a molecule, so that the last line too counts as having one below it.
    for index, (line, next_line) in enumerate(pairwise([*lines, "C"])):
        separator, names = split_header(line)
        key = options.keys[0]
        if not candidate_columns(names, key):
            key = None  # look for the usual names instead
        if not candidate_columns(names, key) or layout.has_molecule(line):
            continue
        is_comment = line.startswith("#")
        if is_comment and len(candidate_columns(names, key)) > 1:
            continue
        (column,) = find_columns(names, [key])
        candidate = _SmilesLayout(
            header_lines=index + 1, separator=separator, column=column, names=names
        )
        if is_comment and _count_molecules(candidate, lines) < molecules_without_header:
            continue  # it only mentions SMILES
        is_first = layout.header_lines == 0
        repeats_header = names == layout.names
        if is_first or (not repeats_header and candidate.has_molecule(next_line)):
            layout = candidate
    return layout


def _count_molecules(layout: _SmilesLayout, lines: list[str]) -> int:
    """Return how many lines have a molecule whose rings all close, unlike an id such as NSC1."""
    count = 0
    for line in lines:
        if line.startswith("#") or not layout.has_molecule(line):
            continue
        without_atoms = re.sub(_ATOM, "", layout.molecule_in(line))
        if all(without_atoms.count(digit) % 2 == 0 for digit in string.digits):
            count += 1
    return count


def _reject_molecules_in_titles(titles: list[tuple[int, str]]) -> Iterator[Reject]:
    """Yield a reject for each molecule above the header, as where two files were joined.

    `titles` are the lines above the header, with their numbers. If only one line begins with a
    molecule, and that line has several words, it is taken for a real title, such as "CNS
    compounds".
    """
    no_header = _SmilesLayout()
    molecules = [
        (number, line)
        for number, line in titles
        if not line.startswith("#") and no_header.has_molecule(line)
    ]
    for number, line in molecules:
        if len(molecules) > 1 or len(_WORD.findall(line)) == 1:
            cause = "a molecule stands above the header; move the header to the top"
            yield Reject(number, cause, line.removesuffix("\n"))
