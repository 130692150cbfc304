"""Remove other languages, junk and near-duplicates from raw text, with datatrove.

    python examples/clean_text.py --input scraped/news.jsonl --language sv \\
        --to corpora/news --work cleaning/news

It needs the extra `clean`. docs/cleaning.md describes the steps. To change a threshold, copy this
script and edit `build_filters`.
"""

import argparse
import contextlib
import functools
import gzip
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from icu4py.breakers import WordBreaker

from megalm.commands import arguments, reading_flags
from megalm.data.readers.conversations import Conversation
from megalm.data.readers.input_files import InputFile, is_url, list_files
from megalm.data.readers.ranges import RecordReader, split_into_ranges
from megalm.data.readers.record import ReadOptions, Reject
from megalm.errors import UserError
from megalm.runtime.logs import setup_logging

try:
    import dill
    import stopwordsiso
    from datatrove.data import Document
    from datatrove.executor import LocalPipelineExecutor, SlurmPipelineExecutor
    from datatrove.pipeline.base import PipelineStep
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
    from datatrove.pipeline.filters.base_filter import BaseFilter
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.hashing import HashConfig
    from datatrove.utils.logging import setup_default_logger
    from datatrove.utils.word_tokenizers import WhitespaceTokenizer
    from py3langid.langid import MODEL_FILE, LanguageIdentifier
except ModuleNotFoundError as error:
    print(f"{error}. Install megalm with its extra: pip install -e '.[clean]'", file=sys.stderr)
    sys.exit(2)

# datatrove's default hash, xxhash, fails on a string since xxhash 4.
MINHASH = minhash.MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))
GOPHER_MIN_WORDS = 50
# Gopher wants a mean of three characters to a word, which good text in these may not have.
SHORT_WORD_LANGUAGES = ("ja", "ko", "vi", "wuu", "yue", "zh")

type Stage = tuple[str, int, list]  # its name, its number of tasks, and its pipeline


class Words(WhitespaceTokenizer):
    """Splits text into words by Unicode's rules. datatrove's own tokenizers need spaCy.

    Punctuation is left out, since the quality filter would count it as words without a letter.
    """

    def word_tokenize(self, text: str) -> list[str]:
        return [word for word in WordBreaker(text, "en") if any(map(str.isalnum, word))]


class Reader(PipelineStep):
    """Reads a task's share of the input with megalm's readers, and sets bad records aside."""

    def __init__(self, files: list[InputFile], options: ReadOptions, rejects: Path) -> None:
        super().__init__()
        self.stats.name = "unreadable"
        self.files = files
        self.options = options
        self.rejects = rejects

    def run(self, data: None, rank: int, world_size: int) -> Iterator[Document]:
        ranges = split_into_ranges(self.files, self.options, (rank, world_size))
        reader = RecordReader(ranges, self.options)
        self.rejects.mkdir(parents=True, exist_ok=True)
        with gzip.open(self.rejects / f"{rank:05d}.jsonl.gz", "wb") as rejects:
            for record in reader.records():
                self.stat_update("total")
                if isinstance(record, Reject):
                    self.stat_update("dropped")
                    rejects.write(record.to_json_line())
                    continue
                file = ranges[reader.range_index].file.name
                if isinstance(record[0], Conversation):
                    raise UserError(f"{file} holds conversations. This script cleans only text.")
                yield make_document({"text": record[0], "file": file})


class LanguageFilter(BaseFilter):
    """Keeps one language. datatrove's own filter downloads its model, and py3langid has one."""

    def __init__(self, language: str, exclusion_writer: JsonlWriter) -> None:
        super().__init__(exclusion_writer)
        self.language = language

    def filter(self, document: Document) -> tuple[bool, str]:
        if not document.text.strip():
            return False, "empty"
        language, _ = language_identifier().classify(document.text)
        return language == self.language, language


@functools.cache
def language_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)


def make_document(record: dict[str, Any]) -> Document:
    """Return datatrove's document for a record, whose text may be a list of sentences."""
    text = record["text"]
    if isinstance(text, list):
        text = " ".join(text)
    return Document(text=text, id=record["file"], metadata=record)


def writer(folder: Path) -> JsonlWriter:
    """Return a writer of each document's record, with any reason that a filter has added."""
    return JsonlWriter(str(folder), adapter=lambda _, document: document.metadata)


def build_filters(args: argparse.Namespace) -> dict[str, BaseFilter]:
    """Return the filters in the order in which they run, by their names in the report."""
    removed = args.work / "removed"
    stop_words = sorted(stopwordsiso.stopwords(args.language))
    words = Words()
    repetition = GopherRepetitionFilter(
        language=words, exclusion_writer=writer(removed / "repetition")
    )
    if args.min_words < GOPHER_MIN_WORDS:
        # In a short text, a phrase that occurs only once can exceed these limits.
        repetition.top_n_grams = ()
    return {
        "language": LanguageFilter(args.language, writer(removed / "language")),
        "quality": GopherQualityFilter(
            min_doc_words=args.min_words,
            max_doc_words=None,  # Gopher's limit of 100,000 would remove books
            min_avg_word_length=None if args.language in SHORT_WORD_LANGUAGES else 3,
            min_stop_words=2 if stop_words else None,
            stop_words=stop_words,
            language=words,
            exclusion_writer=writer(removed / "quality"),
        ),
        "repetition": repetition,
    }


def require_completion(logs: Path, tasks: int) -> Callable[[None, int, int], None]:
    """Return a step that raises `UserError` unless all tasks of an earlier stage have finished.

    datatrove submits a stage of over 1,001 tasks as several job arrays, and the next stage waits
    for the success of only the last one.
    """

    def check(data: None, rank: int, world_size: int) -> None:
        finished = {file.name for file in (logs / "completions").glob("*")}
        unfinished = sorted({f"{task:05d}" for task in range(tasks)} - finished)
        if unfinished:
            raise UserError(
                f"{len(unfinished)} task(s) of the stage {logs.name} have not finished, such as "
                f"{unfinished[0]}. Read their logs in {logs}, and run the command again."
            )

    return check


def build_stages(args: argparse.Namespace, files: list[InputFile]) -> list[Stage]:
    """Return the stages, each of which needs all tasks of the one before it to have finished."""
    work = args.work
    signatures = str(work / "signatures")
    pairs = str(work / "pairs")
    clusters = str(work / "clusters")

    reader = Reader(files, reading_flags.read_options(args), work / "removed/unreadable")
    filters = build_filters(args)
    sign = minhash.MinhashDedupSignature(signatures, MINHASH, language=Words())
    match = minhash.MinhashDedupBuckets(signatures, pairs, config=MINHASH)
    cluster = minhash.MinhashDedupCluster(pairs, clusters, MINHASH)
    dedup = minhash.MinhashDedupFilter(clusters, writer(work / "removed/duplicates"))
    for name, step in {**filters, "duplicates": dedup}.items():
        step.stats.name = name

    def read_filtered(data: None, rank: int, world_size: int) -> Iterator[Document]:
        # MinHash knows a document by its task and position. datatrove's reader would give the
        # files to the wrong tasks if one task had kept nothing, and so written no file.
        file = work / f"filtered/{rank:05d}.jsonl.gz"
        if file.exists():
            with gzip.open(file) as lines:
                for line in lines:
                    yield make_document(json.loads(line))

    def finish(data: None, rank: int, world_size: int) -> None:
        (work / "report.txt").write_text(format_report(work), encoding="utf-8")
        if (work / "kept").exists() and not args.to.exists():
            # The output appears all at once, even on another file system.
            partial = Path(f"{args.to}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            shutil.copytree(work / "kept", partial)
            partial.rename(args.to)
        for folder in ("filtered", "signatures", "kept"):
            shutil.rmtree(work / folder, ignore_errors=True)

    stages: list[Stage] = [
        ("filter", args.tasks, [reader, *filters.values(), writer(work / "filtered"), sign]),
        ("match", MINHASH.num_buckets, [match]),
        ("cluster", 1, [cluster]),
        ("dedup", args.tasks, [read_filtered, dedup, writer(work / "kept")]),
        ("finish", 1, [finish]),
    ]
    for (name, tasks, _), (_, _, next_pipeline) in pairwise(stages):
        next_pipeline.insert(0, require_completion(work / "logs" / name, tasks))
    return stages


def format_report(work: Path) -> str:
    """Return how many documents each step removed, from the statistics of datatrove's tasks."""
    totals: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    for stage in ("filter", "dedup"):
        for file in work.glob(f"logs/{stage}/stats/*.json"):
            for step in json.loads(file.read_text(encoding="utf-8")):
                if step["name"].isidentifier():  # it is one of the steps that this script names
                    totals[step["name"]] += step["stats"].get("total", 0)
                    dropped[step["name"]] += step["stats"].get("dropped", 0)

    read = totals["unreadable"]  # the first step sees every record
    lines = [f"{read:>11,} read"]
    lines += [f"{count:>11,} removed: {name}" for name, count in dropped.items()]
    lines.append(f"{read - dropped.total():>11,} kept")
    lines.append(f"The removed documents are in {work / 'removed'}, with the filters' reasons.")
    return "\n".join(lines) + "\n"


def check_arguments(args: argparse.Namespace) -> None:
    """Raise `UserError` for an argument that cannot work."""
    languages = sorted(language_identifier().labels)
    if args.language not in languages:
        raise UserError(f"--language must be one of {', '.join(languages)}.")
    if any(map(is_url, args.input)):
        raise UserError("--input must be local. Download the files first.")
    if args.work.is_relative_to(args.to) or args.to.is_relative_to(args.work):
        raise UserError("--to and --work must be two folders, with neither inside the other.")
    for folder in map(absolute_path, args.input):
        if args.to.is_relative_to(folder) or args.work.is_relative_to(folder):
            raise UserError(f"--to and --work must be outside the input, {folder}.")
    if args.slurm_partition and shlex.quote(str(args.work)) != str(args.work):
        raise UserError(f"--work: datatrove's Slurm script cannot quote {args.work}. Use another.")


def claim_folders(args: argparse.Namespace, files: list[InputFile]) -> None:
    """Record what the result depends on, or raise `UserError` if the folders are another run's.

    datatrove skips each task that has finished, whatever its input and options were.
    """
    settings = {
        "--language": args.language,
        "--min-words": args.min_words,
        "--tasks": args.tasks,
        "--to": str(args.to),
        "--input": [file.identity for file in files],
        "the flags for reading": str(reading_flags.read_options(args)),
        "the script": hashlib.sha256(Path(__file__).read_bytes()).hexdigest(),
    }
    settings_file = args.work / "settings.json"
    if settings_file.exists():
        earlier = json.loads(settings_file.read_text(encoding="utf-8"))
        changed = [name for name in settings if settings[name] != earlier.get(name)]
        if changed:
            raise UserError(
                f"{args.work} holds a run that differs in {', '.join(changed)}. Delete it and "
                "its output, or give another --work and --to."
            )
    elif any(file.name != ".lock" for file in args.work.iterdir()):
        raise UserError(f"--work: {args.work} holds other files. Name a new folder.")
    if args.to.exists() and not (args.work / "report.txt").exists():
        raise UserError(f"--to: {args.to} exists. Delete it, or name a new folder.")
    args.to.parent.mkdir(parents=True, exist_ok=True)
    if not settings_file.exists():
        settings_file.write_text(json.dumps(settings, indent=2), encoding="utf-8")


def run_locally(args: argparse.Namespace, stages: list[Stage]) -> None:
    for name, tasks, pipeline in stages:
        print(f"Running the stage {name}", flush=True)
        logs = str(args.work / "logs" / name)
        executor = LocalPipelineExecutor(
            pipeline, tasks, min(tasks, args.workers), logs, start_method="fork"
        )
        # datatrove prints pages of statistics for each task.
        with (args.work / "stderr.log").open("a") as log, contextlib.redirect_stderr(log):
            setup_default_logger()
            executor.run()


def submit(args: argparse.Namespace, stages: list[Stage]) -> None:
    """Submit each stage as a job array that waits for the one before it."""
    executor = None
    for name, tasks, pipeline in stages:
        executor = SlurmPipelineExecutor(
            pipeline,
            tasks,
            time=args.slurm_time,
            partition=args.slurm_partition,
            mem_per_cpu_gb=args.slurm_memory,
            qos="",  # the cluster's default
            job_name=f"clean-{name}",
            env_command=f"export PATH={shlex.quote(sysconfig.get_path('scripts'))}:$PATH",
            logging_dir=str(args.work / "logs" / name),
            depends=executor,
        )
        executor.launch_job()
    print(f"Submitted. The last job writes {args.to} and {args.work / 'report.txt'}.")


def clean(args: argparse.Namespace) -> None:
    """Run or submit the stages that are left, and print the report if all have finished."""
    check_arguments(args)
    files = list_files(args.input, "--input")
    if not stopwordsiso.has_lang(args.language):
        print(f"No stop words are known for {args.language}, so the rule on them is left out.")
    # A task gets its pipeline as a pickle, which must hold the globals that this code uses.
    dill.settings["recurse"] = True
    report = args.work / "report.txt"
    args.work.mkdir(parents=True, exist_ok=True)
    with FileLock(args.work / ".lock", timeout=0):
        claim_folders(args, files)
        if not args.slurm_partition:
            run_locally(args, build_stages(args, files))
        elif not (args.work / "logs/finish/completions/00000").exists():
            submit(args, build_stages(args, files))
            return
    print(report.read_text(encoding="utf-8"), end="")
    if not args.to.exists():
        raise UserError(
            f"{args.to} does not exist: no document was kept, or it was deleted. To clean again, "
            f"delete {args.work}."
        )


def absolute_path(name: str) -> Path:
    return Path(name).expanduser().resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    positive = arguments.number(int, 1)
    add("--input", nargs="+", required=True, help="files, globs or folders of raw text")
    add("--language", required=True, help="the language to keep, such as en or sv")
    add("--to", type=absolute_path, required=True, help="a new folder for the clean text")
    add("--work", type=absolute_path, required=True, help="a folder for logs and removed text")
    add("--min-words", type=positive, default=GOPHER_MIN_WORDS, help="of a document (default: 50)")
    add(
        "--tasks",
        type=positive,
        default=16,
        help="the parts to divide the input into (default: 16)",
    )
    add("--workers", type=positive, default=os.cpu_count(), help="default: one for each core")
    add("--slurm-partition", help="submit the tasks to this partition")
    add("--slurm-time", default="12:00:00", help="a task's time limit (default: 12:00:00)")
    add("--slurm-memory", type=positive, default=4, help="a task's memory in GB (default: 4)")
    reading_flags.add_arguments(parser, on_error=False)
    args = parser.parse_args()
    setup_logging(to_stderr=True)
    try:
        clean(args)
    except Timeout:
        parser.exit(2, f"Another run is using {args.work}. Wait for it to end.\n")
    except (UserError, OSError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
