"""Sentence splitters against a treebank: precision, recall and F1 of their boundaries, and speed.

    python benchmarks/sentences.py TEXT.jsonl GOLD.jsonl [--language sv] [--wrap 72]

`text` is a string in the first file and the list of its sentences in the second. A boundary is the
number of non-whitespace characters before it; the end of a document is not scored. Splitters that
are not installed are left out. Speed is in MB of UTF-8 per CPU second.
"""

import argparse
import json
import re
import textwrap
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

Splitter = Callable[[str], Iterable[str]]


def _spacy(module: Any, language: str) -> Splitter:
    pipeline = module.blank(language)
    pipeline.add_pipe("sentencizer")
    return lambda text: [sentence.text for sentence in pipeline(text).sents]


def _syntok(module: Any, language: str) -> Splitter:
    return lambda text: [
        "".join(token.spacing + token.value for token in sentence)
        for paragraph in module.analyze(text)
        for sentence in paragraph
    ]


CANDIDATES: dict[str, Callable[[Any, str], Splitter]] = {  # by the module to import
    "megalm.data.preprocessing.sentences": lambda m, code: partial(
        m.split_sentences, language=code
    ),
    "re": lambda m, code: re.compile(r"(?<=[.!?])\s+").split,
    "sentencex": lambda m, code: partial(m.segment, code),
    "icu4py.breakers": lambda m, code: partial(m.SentenceBreaker, locale=f"{code}@ss=standard"),
    "blingfire": lambda m, code: lambda text: m.text_to_sentences(text).split("\n"),
    "sentence_splitter": lambda m, code: m.SentenceSplitter(code).split,
    "syntok.segmenter": _syntok,
    "pysbd": lambda m, code: m.Segmenter(code if code != "sv" else "da").segment,  # has no Swedish
    "spacy": _spacy,
    "yasbd": lambda m, code: m.BoundaryDetector(code).segment,
    "nupunkt": lambda m, code: m.sent_tokenize,
}


def boundaries(texts: Iterable[Iterable[str]]) -> set[tuple[int, int]]:
    found = set()
    for document, pieces in enumerate(texts):
        ends = [0, *accumulate(len("".join(piece.split())) for piece in pieces)]
        found |= {(document, end) for end in ends if 0 < end < ends[-1]}
    return found


def scores(found: set[tuple[int, int]], gold: set[tuple[int, int]]) -> str:
    right = 100 * len(found & gold)
    totals = len(found), len(gold), (len(found) + len(gold)) / 2
    return "".join(f"{right / total:7.1f}" if total else "      -" for total in totals)


def speed(split: Splitter, texts: list[str]) -> float:
    size, start = 0, time.process_time()
    while time.process_time() - start < 1:
        for text in texts:
            list(split(text))
            size += len(text.encode())
    return size / 1e6 / (time.process_time() - start)


def read(file: Path) -> list[Any]:
    return [json.loads(line)["text"] for line in file.read_bytes().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("gold", type=Path)
    parser.add_argument("--language", default="sv")
    parser.add_argument("--wrap", type=int, help="hard-wrap first, with blank lines between lines")
    args = parser.parse_args()
    texts, gold = read(args.text), boundaries(read(args.gold))
    if args.wrap:
        fill = textwrap.TextWrapper(args.wrap, break_long_words=False, break_on_hyphens=False).fill
        texts = ["\n\n".join(map(fill, text.split("\n"))) for text in texts]
    ends = boundaries(text.split("\n") for text in texts)
    print(
        f"{len(gold - ends)} boundaries inside lines, {len(gold & ends)} at {len(ends)} line ends"
    )
    print(f"{'P, R, F1':22}{'all':>21}{'inside lines':>21}{'line ends':>21}{'MB/s':>9}")
    for name, build in CANDIDATES.items():
        try:
            split = build(import_module(name), args.language)
        except ImportError:
            continue
        found = boundaries(map(split, texts))
        parts = (found, gold), (found - ends, gold - ends), (found & ends, gold & ends)
        print(f"{name:22}{''.join(scores(*part) for part in parts)}{speed(split, texts):9.2f}")


if __name__ == "__main__":
    main()
