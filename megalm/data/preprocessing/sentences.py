"""Sentence splitting: Unicode's rules by ICU, corrected for abbreviations and hard wrapping."""

import re
from collections.abc import Iterator
from itertools import pairwise

from icu4py.breakers import SentenceBreaker

# General rules cover an abbreviation before lower case or a number, so these are the ones that lead
# up to a name. Those that often end a sentence (m.m., osv., etc.) are left out.
_BEFORE_NAMES = {
    "en": "adm approx brig capt cf col cpl dr e.g gen gov hon i.e lt maj messrs mr mrs ms mt pres"
    " prof rep rev sen sgt st v viz vs",
    "sv": "ang bl.a d.v.s dir doc dr dvs enl exkl f.d fr fr.o.m hr inkl jfr kand m.a.o mr mrs"
    " p.g.a pga prof resp s.k st t.ex t.o.m tf v",
}
_ABBREVIATIONS = {language: frozenset(words.split()) for language, words in _BEFORE_NAMES.items()}
_TITLES = frozenset({"dr", "mr", "mrs", "prof", "sr", "sra", "st"})  # for any other language
_COMMON_WORDS = {  # of those languages whose rules are not the general ones
    "en": "the and of to that with was were which this from have has been are by he she it they"
    " his not would you",
    "sv": "och att är på för med av inte som till ett jag hon han det var från har också eller"
    " när så vid då sedan över där kl.",
    "el": "και το του της την με από είναι",
}
_SIGNS = {
    language: {*words.split(), *(f"{word}." for word in _ABBREVIATIONS.get(language, ()))}
    - {f"{title}." for title in _TITLES}
    for language, words in _COMMON_WORDS.items()
}
_CHARACTERS_LOOKED_AT = 2000
_WRAPPED_WIDTHS = range(50, 101)  # headings tend to be shorter, and whole paragraphs longer
_NUMBER_AFTER_LONG_WORD = re.compile(r"\.(?<=[^\W\d]{5}\.) \d")
_LETTER_AFTER_STOP = re.compile(r"(?<=[.!?] )\w")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_BREAKS = "\n\r\x85\u2028\u2029"
_OPENERS = "([\"'«»\u2018\u2019\u201c\u201d"


def split_sentences(text: str, language: str, *, keep_newlines: bool = False) -> list[str]:
    """The sentences of `text`, stripped and non-empty; none if it is only whitespace.

    With `keep_newlines` each keeps the whitespace after it, and the first also that before it, so
    that they join to `text`. The language `auto` is that of `text` itself.
    """
    if language == "auto":
        language = _language_of(text)
    view = _view(text)
    try:
        starts = list(_starts(view, language))
    except UnicodeEncodeError:
        starts = list(_starts(_SURROGATE.sub("\ufffd", view), language))
    parts = (text[start:end] for start, end in pairwise([0, *starts, len(text)]))
    return [part if keep_newlines else stripped for part in parts if (stripped := part.strip())]


def check_language(language: str) -> str | None:
    """A note for the user if `language` has no rules of its own."""
    if language in (*_ABBREVIATIONS, "auto"):
        return None
    return (
        f"No sentence rules for {language!r}, only for {' and '.join(_ABBREVIATIONS)}: Unicode's"
        " general rules apply, so most abbreviations end a sentence if a capital follows."
    )


def _language_of(text: str) -> str:
    """Only as far as it decides the rules, and for each document, as a source may mix languages."""
    words = text[:_CHARACTERS_LOOKED_AT].lower().replace("(", " ").split()
    counts = {language: sum(map(signs.__contains__, words)) for language, signs in _SIGNS.items()}
    likeliest = max(counts, key=counts.__getitem__)
    return likeliest if counts[likeliest] else "und"


def _view(text: str) -> str:
    """What ICU reads. It has the length of `text`, so that sentences are cut from the original."""
    view = _unwrap(text)
    # ICU needs a capital after a full stop. Neither "1930 var ..." nor lower-cased text has one.
    if view.islower():
        view = _LETTER_AFTER_STOP.sub(lambda letter: letter[0].upper()[0], view)
    return _NUMBER_AFTER_LONG_WORD.sub(". X", view)


def _unwrap(text: str) -> str:
    """`text` with spaces for the newlines of hard wrapping, at each of which ICU would break."""
    lines = text.replace("\r\n", " \n").split("\n")
    parts = [lines[0]]
    for line, following in pairwise(lines):
        last, first = line.rstrip()[-1:], following.lstrip()[:1]
        runs_on = first.islower() or last == "," or (len(line) in _WRAPPED_WIDTHS and last != ":")
        parts += (" " if last and first and runs_on else "\n", following)
    return "".join(parts)


def _starts(view: str, language: str) -> Iterator[int]:
    """Where each sentence but the first starts, which is never at whitespace."""
    abbreviations = _ABBREVIATIONS.get(language, _TITLES)
    offset, before = 0, ""
    # ICU's own abbreviations (`@ss=standard`) are not used: with them "Weber." ends no sentence.
    # Lengths are summed because ICU's own offsets count UTF-16 units.
    for part in SentenceBreaker(view, language):
        offset += len(part)
        if after := part.lstrip():
            if before and _is_break(before, after, abbreviations):
                yield offset - len(after)
            before = part


def _is_break(before: str, after: str, abbreviations: frozenset[str]) -> bool:
    if before[-1] in _LINE_BREAKS:
        return True
    if after[0].islower():  # "Why?" she asked.
        return False
    if not before[-1].isspace():  # as in a URL; Chinese and Japanese need no space
        return not (before[-1] + after[0]).isascii()
    word = before.rsplit(None, 1)[-1].lstrip(_OPENERS)
    if not word.endswith("."):
        return True
    stem = word[:-1]
    is_initial = stem.isupper() and len(stem.rpartition(".")[2]) == 1
    labels_number = after[0].isdigit() and stem.isalpha() and len(stem) < 5  # No. 2, kl. 14
    return not (is_initial or labels_number or stem.lower() in abbreviations)
