"""`megalm preprocess`: JSONL to indexed datasets, under Megatron-LM's flags."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from megalm.config.data import language_code
from megalm.data.indexing import IndexOptions, write_index
from megalm.data.jsonl import read_jsonl
from megalm.data.tokenizer import Tokenizer
from megalm.data.tokenizer_files import (
    bpe_from_vocabulary,
    load_tokenizer,
    reading_tokenizer,
    wordpiece_from_vocabulary,
)
from megalm.errors import UserError

_WORDPIECE_LOWERCASES = {"BertWordPieceLowerCase": True, "BertWordPieceCase": False}
_TOKENIZER_TYPES = (
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "GPT2BPETokenizer",
    *_WORDPIECE_LOWERCASES,
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, type=Path, help="a JSONL file")
    add("--output-prefix", required=True, help="PREFIX_KEY_document.bin and .idx are written")
    add("--json-keys", nargs="+", default=["text"], help="the keys to index; default: text")
    add("--split-sentences", action="store_true", help="one sequence a sentence; writes _sentence")
    add(
        "--lang",
        type=language_code,
        default="en",
        help="the sentences' language, as a code such as sv",
    )
    add("--append-eod", action="store_true", help="end each document with the end token")
    add("--workers", type=int, help="tokenizer threads; default: one for each core")
    add("--tokenizer-type", choices=_TOKENIZER_TYPES, default="HuggingFaceTokenizer")
    add("--tokenizer-model", help="a hub name, folder, tokenizer.json, .model or vocab.txt")
    add("--vocab-file", type=Path, help="for the WordPiece types and GPT2BPETokenizer")
    add("--merge-file", type=Path, help="for GPT2BPETokenizer")
    add(
        "--tokenizer-hf-no-include-special-tokens",
        action="store_true",
        help="leave out what the tokenizer puts around each text, such as [CLS] and [SEP]",
    )


def preprocess(args: Namespace) -> None:
    if not args.input.exists():
        raise UserError(f"--input {args.input} does not exist.")
    if args.workers is not None:
        if args.workers < 1:
            raise UserError(f"--workers must be at least 1; got {args.workers}.")
        os.environ["RAYON_NUM_THREADS"] = str(args.workers)
    tokenizer = _tokenizer(args)
    options = IndexOptions(
        sentence_language=args.lang if args.split_sentences else None,
        append_eod=args.append_eod,
        add_special=not args.tokenizer_hf_no_include_special_tokens,
    )
    level = "sentence" if args.split_sentences else "document"
    for key in args.json_keys:
        prefix = Path(f"{args.output_prefix}_{key}_{level}")
        documents = read_jsonl(args.input, key)
        print(f"{prefix}: {write_index(documents, tokenizer, options, prefix, str(args.input))}")


def _tokenizer(args: Namespace) -> Tokenizer:
    kind = args.tokenizer_type
    if kind in _WORDPIECE_LOWERCASES:
        needed = ["vocab_file"]
    else:
        needed = ["vocab_file", "merge_file"] if kind == "GPT2BPETokenizer" else ["tokenizer_model"]
    for name in ("tokenizer_model", "vocab_file", "merge_file"):
        if (getattr(args, name) is not None) != (name in needed):
            verb = "needs" if name in needed else "does not use"
            raise UserError(f"--tokenizer-type {kind} {verb} --{name.replace('_', '-')}.")
    if args.tokenizer_model is not None:
        return load_tokenizer(args.tokenizer_model)
    files = [getattr(args, name) for name in needed]
    with reading_tokenizer(" and ".join(map(str, files))):
        if kind == "GPT2BPETokenizer":
            return bpe_from_vocabulary(*files)
        return wordpiece_from_vocabulary(args.vocab_file, _WORDPIECE_LOWERCASES[kind])
