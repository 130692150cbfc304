"""`megalm preprocess`, which turns raw text into indexed datasets and takes Megatron-LM's flags."""

import logging
import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from megalm.commands import arguments, cleaning_flags, reading_flags
from megalm.config.data import language_code
from megalm.config.paths import expand_name
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.preprocessing.indexing import IndexJob, warn_of_lost_text, write_index
from megalm.data.preprocessing.overwrite_guard import check_replaceable, origin_digest
from megalm.data.readers.input_files import is_url, list_files
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.eos import end_token_candidates, with_end_token
from megalm.dialects import megatron_tokenizer
from megalm.errors import UserError
from megalm.limits import MOST_WORKERS
from megalm.runtime.logs import setup_logging
from megalm.runtime.outputs import claim_name

log = logging.getLogger(__name__)

_MAX_INPUTS_NAMED = 3  # with more, messages say "The input" in place of their names


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--input", required=True, nargs="+", action="extend", help="files, globs, folders or URLs"
    )
    parser.add_argument(
        "--output-prefix",
        required=True,
        help="write PREFIX_KEY_document.bin and .idx, where KEY is text unless you give "
        "--json-keys",
    )
    parser.add_argument(
        "--append-eod",
        action="store_true",
        help="end each document, except a conversation, with the end token",
    )
    parser.add_argument(
        "--end-token", metavar="TOKEN", help="as --append-eod, but with this special token"
    )
    parser.add_argument(
        "--split-sentences",
        action="store_true",
        help="store each sentence apart, for BERT; the files' names then end in _sentence",
    )
    parser.add_argument(
        "--lang",
        type=arguments.with_error_message(language_code),
        default="auto",
        help="the language whose rules split sentences, such as sv; default: each document's own",
    )
    parser.add_argument(
        "--keep-newlines",
        action="store_true",
        help="let a sentence keep the white space that follows it",
    )
    parser.add_argument(
        "--workers",
        type=arguments.number(int, 1, MOST_WORKERS),
        help="the number of processes; default: one for each core, up to 32",
    )
    subset = parser.add_mutually_exclusive_group()
    subset.add_argument(
        "--shard",
        type=arguments.shard,
        metavar="I/N",
        help="tokenize only part I of N, counted from 0, and add I and N to the prefix",
    )
    subset.add_argument(
        "--max-tokens",
        type=arguments.count,
        metavar="N",
        help="stop after so many tokens, such as 3e9 or 3B",
    )
    cleaning_flags.add_arguments(parser)
    megatron_tokenizer.add_arguments(parser)
    reading_flags.add_arguments(parser, several_keys=True)


def run(args: Namespace) -> None:
    """Write one dataset for each JSON key, while no other job can write to the same prefixes."""
    setup_logging()
    megatron_tokenizer.check_flags(args)
    if is_url(args.output_prefix):
        raise UserError(f"--output-prefix must be on a disk; got {args.output_prefix}.")
    if not args.split_sentences and (args.lang != "auto" or args.keep_newlines):
        log.info("--lang and --keep-newlines have no effect without --split-sentences.")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers are processes, not threads
    prefixes = _output_prefixes(args)
    if len(prefixes) > 1 and cleaning_flags.read_cleaning(args).is_on:
        raise UserError(
            "--dedup and --min-tokens would remove other records for each of --json-keys, so the "
            "datasets would not stay in step. Run the command once for each key."
        )
    with ExitStack() as locks:
        for prefix in dict.fromkeys(prefixes):
            locks.enter_context(claim_name(prefix, "--output-prefix"))
        _write_datasets(args, prefixes)


def _output_prefixes(args: Namespace) -> list[Path]:
    """Return the prefix of each key's dataset, named as Megatron-LM names it."""
    base = args.output_prefix
    if args.shard:
        shard_index, shard_count = args.shard
        base = f"{base}_{shard_index:05d}-of-{shard_count:05d}"
    level = "sentence" if args.split_sentences else "document"
    keys = reading_flags.read_options(args).keys
    return [Path(f"{base}_{key or 'text'}_{level}").expanduser() for key in keys]


def _write_datasets(args: Namespace, prefixes: list[Path]) -> None:
    """Index the input once for each key, after checking that no other dataset is overwritten."""
    # A dataset records a digest of its inputs' paths. Only the same inputs may overwrite it.
    origin = origin_digest(expand_name(name, "--input") for name in args.input)
    job = IndexJob(
        name=" ".join(args.input) if len(args.input) <= _MAX_INPUTS_NAMED else "The input",
        files=list_files(args.input, "--input"),
        tokenizer=_load_tokenizer(args),
        options=IndexOptions(
            sentence_language=args.lang if args.split_sentences else None,
            keep_newlines=args.keep_newlines and args.split_sentences,
            append_eod=args.append_eod or args.end_token is not None,
            add_special=not args.tokenizer_hf_no_include_special_tokens,
        ),
        reading=reading_flags.read_options(args),
        skip_bad=args.on_error == "skip",
        shard=args.shard if args.shard else (0, 1),
        max_tokens=args.max_tokens,
        cleaning=cleaning_flags.read_cleaning(args),
        workers=args.workers,
        origin=origin,
    )
    for prefix in prefixes:
        check_replaceable(prefix, origin)
    for key_index, prefix in enumerate(prefixes):
        statistics = write_index(replace(job, key_index=key_index), prefix)
        print(f"{prefix}: {statistics}")
        warn_of_lost_text(job.name, prefix, statistics.counts())


def _load_tokenizer(args: Namespace) -> Tokenizer:
    """Return the tokenizer that the flags name, with the end token that documents are to get."""
    tokenizer = megatron_tokenizer.tokenizer_from_flags(args)
    end_tokens = end_token_candidates(tokenizer)
    adds_bos_and_eos_itself = tokenizer.document_bos is not None  # as the byte tokenizer does
    if adds_bos_and_eos_itself:
        if args.end_token not in (None, *end_tokens):
            raise UserError(f"--end-token does not apply to the tokenizer {tokenizer.name}.")
        return tokenizer
    if args.end_token is not None:
        return with_end_token(tokenizer, args.end_token, "--end-token")
    if args.append_eod and end_tokens:
        return with_end_token(tokenizer, end_tokens[0], "--append-eod")
    return tokenizer
