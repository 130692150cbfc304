"""That a family is known only to its folder, the table and the dialects."""

import re

from tests.helpers import ROOT

# Not counted are the names of classes in `tokenizers` and `transformers`.
FAMILY = re.compile(r"bert(?!a|WordPiece|Normalizer|PreTokenizer|Tokenizer)|gpt(?!2Tok)|blt", re.I)


def test_few_lines_outside_the_families_name_one():
    source, owners = ROOT / "megalm", ("models/", "dialects/", "config/families.py")
    files = (f for f in source.rglob("*.py") if not str(f.relative_to(source)).startswith(owners))
    lines = [line for f in files for line in f.read_text().splitlines() if FAMILY.search(line)]
    assert len(lines) <= 8, lines
