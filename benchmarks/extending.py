"""Count the tokens of held-out texts before and after `megalm tokenizer --extend`.

    python benchmarks/extending.py TRAINING_TEXT HELD_OUT.jsonl... [--add 4000]

It prints a JSON line for each tokenizer and held-out file. WikiText's `<unk>` marks are removed
from the held-out text, because some tokenizers read them as a special token.
"""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from megalm import cli
from megalm.data.tokenizers.load import load_tokenizer

TOKENIZERS = [
    "HuggingFaceTB/SmolLM2-135M",
    "google-bert/bert-base-cased",
    "FacebookAI/xlm-roberta-base",
]


def count_tokens(tokenizer_name: str, file: Path) -> int:
    with file.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"].replace("<unk>", "") for line in lines]
    return sum(len(ids) for ids in load_tokenizer(tokenizer_name).encode(texts))


def compare(name: str, args: argparse.Namespace, folder: Path) -> None:
    """Extend a tokenizer into `folder`, and print its counts on each held-out file."""
    flags = [f"--extend={name}", f"--input={args.training}", f"--add={args.add}", f"--to={folder}"]
    with redirect_stdout(io.StringIO()):
        cli.main(["tokenizer", *flags])
    added = len(load_tokenizer(str(folder))) - len(load_tokenizer(name))
    for file in args.held_out:
        before = count_tokens(name, file)
        after = count_tokens(str(folder), file)
        result = {"tokenizer": name, "added": added, "text": file.name}
        print(json.dumps({**result, "before": before, "after": after}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("held_out", type=Path, nargs="+")
    parser.add_argument("--add", type=int, default=4000)
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    args = parser.parse_args()

    for name in args.tokenizers:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, args, Path(folder, "extended"))


if __name__ == "__main__":
    main()
