"""The subcommands `megalm data info`, `merge`, `prepare` and `show`.

An indexed dataset is Megatron's `PREFIX.bin` and `PREFIX.idx`. One that megalm wrote also has a
*sidecar*, `PREFIX.megalm.json`, which records its tokenizer and some counts.
"""

import glob
import json
import logging
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from megalm.api import load_config
from megalm.commands import arguments, cleaning_flags
from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.indexed.spans import evenly_spaced
from megalm.data.indexed.statistics import read_statistics
from megalm.data.paths import indexed_prefix
from megalm.data.preprocessing.merge import merge_datasets
from megalm.data.readers.splits import select_split
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import load_tokenizer, with_recorded_rules
from megalm.errors import UserError
from megalm.runtime.libraries import import_megatron
from megalm.runtime.logs import setup_logging
from megalm.runtime.outputs import claim_name
from megalm.training.data.held_out import check_sources

log = logging.getLogger(__name__)

_SHOWN_TOKENS = 64  # of each document that `info` prints
# A larger dataset is read whole only if the user asks for that.
_MAX_UNASKED_TOKENS = 1 << 31
_MAX_UNASKED_DOCUMENTS = 1 << 25
_DATASET_FILE = re.compile(r"\.(bin|idx|megalm\.json|rejects\.jsonl)$")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the four subcommands, each with its flags."""
    subparsers = parser.add_subparsers(required=True, metavar="TASK")

    def add_task(name: str, summary: str, task: Callable[[Namespace], None]) -> ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(task=task, parser=subparser)
        return subparser

    add_info_arguments(add_task("info", "Show a dataset's counts, and some documents.", run_info))
    add_merge_arguments(add_task("merge", "Join datasets end to end.", run_merge))
    arguments.add_config(add_task("prepare", "Fill a run's cache, without a GPU.", run_prepare))
    add_show_arguments(add_task("show", "Print the samples of one step of a run.", run_show))


def run(args: Namespace) -> None:
    """Run the subcommand that was chosen."""
    args.task(args)


def add_info_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prefixes", nargs="+", metavar="PREFIX", help="indexed datasets, globs or folders")
    add(
        "--tokenizer",
        "--tokenizer-model",
        help="the tokenizer to decode with; default: the one that made the dataset",
    )
    add(
        "--samples",
        type=arguments.number(int, 0),
        default=3,
        help="the number of documents to show; default: 3",
    )
    add(
        "--duplicates",
        action="store_true",
        help="count the duplicates, even if a large .bin must be read",
    )
    add("--json", action="store_true", help="print one JSON object for each dataset")


def add_merge_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prefixes", nargs="*", metavar="PREFIX", help="indexed datasets, globs or folders")
    add(
        "--input",
        nargs="+",
        action="extend",
        default=[],
        help="Megatron-LM's way to name the datasets",
    )
    add("--output-prefix", "--to", required=True, type=arguments.path, help="the new dataset")
    cleaning_flags.add_arguments(parser)


def add_show_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=arguments.path, metavar="RUN", help="a run folder")
    add(
        "--step",
        type=arguments.count,
        required=True,
        metavar="N",
        help="the step, which may be past or still to come",
    )
    add("--json", action="store_true", help="print one JSON object for each sample, with its ids")


def run_info(args: Namespace) -> None:
    """Print the statistics and a few documents of each indexed dataset."""
    setup_logging(to_stderr=True)
    for prefix in _find_prefixes(args.prefixes):
        _print_info(prefix, args)


def run_merge(args: Namespace) -> None:
    """Concatenate indexed datasets into a new one."""
    setup_logging()
    with claim_name(args.output_prefix, "--output-prefix"):
        prefixes = _find_prefixes(args.prefixes + args.input, output_prefix=args.output_prefix)
        cleaning = cleaning_flags.read_cleaning(args)
        statistics = merge_datasets(prefixes, args.output_prefix, cleaning)
        if statistics.lists_documents:
            tokenizer = None
            with suppress(UserError):  # ids are then shown in place of the first words
                tokenizer = _load_tokenizer_of(args.output_prefix, Sidecar.read(args.output_prefix))
            statistics.read_texts(BinIdxReader(args.output_prefix), tokenizer)
    print(f"{args.output_prefix}: {statistics}")
    print("  From: " + ", ".join(map(str, prefixes)))


def run_prepare(args: Namespace) -> None:
    """Index and split a run's sources, so that its first job finds them in the cache."""
    setup_logging()
    config = load_config(args.config, args.overrides)
    check_sources(config)
    import_megatron()
    from megalm.training.prepare import prepare_data  # imports torch, which is slow

    prepare_data(config)
    log.info("The data and the tokenizer are ready. Their cache is %s", config.cache_dir)


def run_show(args: Namespace) -> None:
    """Print the samples that a run read, or will read, in one step."""
    setup_logging(to_stderr=True)
    import_megatron()
    from megalm.training.data.replay import samples_of_step  # imports torch, which is slow

    step = samples_of_step(args.folder, args.step)
    count = f"{len(step.samples):,} samples"
    if step.is_taken:
        heading = f"Step {args.step:,} read {count}."
    else:
        heading = f"Step {args.step:,} reads {count}, if the run goes on as it is set."
    if args.json:
        log.info("%s", heading)
        for sample in step.samples:
            fields = {name: value for name, value in asdict(sample).items() if value is not None}
            print(json.dumps(fields))
    else:
        print(heading)
        for number, sample in enumerate(step.samples, 1):
            # `repr` escapes control characters, so that no text or name can steer the terminal.
            title = f"{number}. {sample.source!r}, epoch {sample.epoch}:"
            if sample.parts is None:
                print(f"{title} {sample.text!r}")
                continue
            print(title)
            for part in sample.parts:
                print(f"  {'scored' if part.scored else '':>6}  {part.text!r}")


def _print_info(prefix: Path, args: Namespace) -> None:
    """Print what `megalm data info` says of one dataset."""
    reader = BinIdxReader(prefix)
    sidecar = Sidecar.read(prefix)
    is_small = reader.tokens <= _MAX_UNASKED_TOKENS and reader.documents <= _MAX_UNASKED_DOCUMENTS
    statistics = read_statistics(reader, sidecar, may_read_tokens=is_small or args.duplicates)
    if statistics.duplicates is None:
        log.info(
            "%s is large and has not recorded its duplicates. --duplicates counts them.", prefix
        )
    tokenizer = None
    if args.samples:
        tokenizer = _load_decoding_tokenizer(args.tokenizer, sidecar, prefix)
        statistics.read_texts(reader, tokenizer)
    samples: dict[int, str | list[int]] = {}  # by their document numbers
    for number in evenly_spaced(reader.documents, args.samples):
        ids = reader.document(number, _SHOWN_TOKENS).tolist()
        samples[number] = _shown_text(ids, tokenizer, reader)
    tokenizer_name = sidecar.tokenizer.name if sidecar else None
    if args.json:
        info = {
            "prefix": str(prefix),
            "dtype": reader.dtype.name,
            "tokenizer": tokenizer_name,
            "duplicates": None,  # unless they are counted
            **statistics.counts(),
            "lengths": statistics.percentiles(),
            "samples": samples,
        }
        print(json.dumps(info))
    else:
        print(f"{prefix}: {statistics}")
        print(f"  Ids: {reader.dtype}, by {tokenizer_name or 'an unrecorded tokenizer'}")
        for number, sample in samples.items():
            print(f"  Document {number}: {sample!r}")


def _shown_text(
    ids: list[int], tokenizer: Tokenizer | None, reader: BinIdxReader
) -> str | list[int]:
    """Return the text of a dataset's ids, or without a tokenizer the ids themselves."""
    if tokenizer is None:
        return ids
    if reader.has_conversations:  # the special tokens show whose turn it is
        return tokenizer.decode_with_special_tokens(ids)
    return tokenizer.decode(ids)


def _load_decoding_tokenizer(
    flag_value: str | None, sidecar: Sidecar | None, prefix: Path
) -> Tokenizer | None:
    """Load the tokenizer that `--tokenizer` names, or else the one that the sidecar records.

    If the flag is not given and no tokenizer can be loaded, warn and return None: the documents
    can still be shown as ids.
    """
    try:
        return _load_tokenizer_of(prefix, sidecar, flag_value)
    except UserError as error:
        if flag_value:
            raise
        log.warning("%s To see text in place of ids, give --tokenizer.", error)
        return None


def _load_tokenizer_of(prefix: Path, sidecar: Sidecar | None, name: str | None = None) -> Tokenizer:
    """Load the tokenizer that made a dataset, by `name` if that is given, or raise `UserError`."""
    if sidecar is None:
        if name is None:
            raise UserError(f"{prefix} does not record its tokenizer.")
        return load_tokenizer(name)
    tokenizer = load_tokenizer(name or sidecar.tokenizer.name)
    rules_digest = sidecar.tokenizer.cuts  # of tokenization rules such as lower-casing
    tokenizer = with_recorded_rules(tokenizer, rules_digest)
    sidecar.check_tokenizer(tokenizer, str(prefix), "--tokenizer")
    return tokenizer


def _find_prefixes(names: list[str], output_prefix: Path | None = None) -> list[Path]:
    """Return the prefixes of the datasets that `names` mean: prefixes, files, globs or folders.

    A shell's glob gives all files of a dataset, so a dataset that is found by its files counts
    once. A merge passes its `output_prefix`, so that a glob or folder does not make the output one
    of the inputs. Raises `UserError` for raw text, if no dataset is found, or if a merge's glob or
    folder mixes training and held-out data.
    """
    prefixes: list[Path] = []
    resolved_output = output_prefix.resolve() if output_prefix else None
    for name in names:
        files = _matching_files(name)
        if files is None:
            named_prefix = indexed_prefix(name, "PREFIX")
            if named_prefix is None:
                raise UserError(f"{name} is raw text. Index it first, with `megalm preprocess`.")
            prefixes.append(named_prefix)
            continue
        if output_prefix and files:
            _check_single_split(name, files, output_prefix)
        for file in sorted(files, key=_natural_sort_key):
            prefix = Path(file).with_suffix("")
            is_new = prefix not in prefixes and prefix.resolve() != resolved_output
            if file.endswith((".bin", ".idx")) and is_new:
                prefixes.append(prefix)
    if not prefixes:
        raise UserError(f"There is no indexed dataset in {' '.join(names) or 'the arguments'}.")
    return prefixes


def _matching_files(name: str) -> list[str] | None:
    """Return a folder's `.idx` files, a glob's matches, or `[name]` for one file of a dataset.

    Returns None for any other name, such as a prefix. A `.partial` folder holds an unfinished
    dataset, and gives no files.
    """
    path = arguments.path(name)
    is_prefix = Path(f"{path}.idx").exists()
    if path.is_dir() and not is_prefix:
        is_unfinished_dataset = path.suffix == ".partial"
        return [] if is_unfinished_dataset else [str(file) for file in path.glob("*.idx")]
    has_wildcards = glob.escape(name) != name
    if has_wildcards and not is_prefix:
        # Unlike `Path.glob`, this takes a pattern in any folder.
        return glob.glob(f"{path}") + glob.glob(f"{path}.idx")  # noqa: PTH207
    if _DATASET_FILE.search(name):
        return [name]
    return None


def _check_single_split(name: str, files: list[str], output_prefix: Path) -> None:
    """Raise `UserError` if, by their names, the files to merge mix training and held-out data."""
    inputs = [file for file in files if Path(file).with_suffix("") != output_prefix]
    indexes = sorted(file for file in inputs if file.endswith(".idx"))
    select_split(indexes, name, "PREFIX", is_folder=False)  # called only for its refusal


def _natural_sort_key(name: str) -> list[str]:
    """Return a key that sorts the numbers in names by value, so that `a2` comes before `a10`."""
    chunks = re.split(r"(\d+)", name)
    return [chunk.zfill(20) if chunk.isdigit() else chunk for chunk in chunks]
