"""The models that `throughput.py` times, and indexed random data with their rows' lengths."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from megalm.data.preprocessing.indexing import IndexJob, write_index
from megalm.data.readers.files import list_files
from megalm.data.tokenizers.files import load_tokenizer

MICRO_BATCHES = 8
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@dataclass(frozen=True)
class Workload:
    model: dict[str, Any]
    vocabulary: int | None  # None for bytes
    rows: int  # in a micro-batch
    length: int
    precision: str
    steps: int  # to warm up and to empty the loader's queue, and as many again to time
    sentences: int  # in a document
    sentence_words: tuple[int, int]

    def shrunk(self) -> Self:
        tiny = {"layers": 1, "hidden_size": 32, "heads": 2}
        local = {"local": {"hidden_size": 16, "heads": 2}} if "local" in self.model else {}
        return replace(self, model=self.model | tiny | local, rows=2, length=32, steps=2)

    def write(self, folder: Path) -> Path:
        """The data, and a config whose run outlasts the timed steps."""
        tokenizer = self._write_data(folder)
        config = {
            "run": {"dir": str(folder / "run")},
            "model": self.model,
            "tokenizer": {"name": tokenizer},
            "data": {"blend": str(folder / "data"), "split": "100,0,0", "seq_length": self.length},
            "train": {
                "global_batch_size": MICRO_BATCHES * self.rows,
                "micro_batch_size": self.rows,
                "precision": self.precision,
            },
            "optimizer": {"lr": 1e-4, "initial_loss_scale": 1024},
            "log": {"every": self.steps},
        }
        (folder / "config.json").write_text(json.dumps(config))
        return folder / "config.json"

    def _write_data(self, folder: Path) -> str:
        rng = np.random.default_rng(0)
        if self.vocabulary is None:  # with its space, a word is a patch of 4.5 bytes on average
            letters = rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (50_000, 4))
            name, words = "bytes", ["".join(word[n % 2 :]) for n, word in enumerate(letters)]
        else:
            name = str(folder / "vocab.txt")
            words = [f"w{n}" for n in range(self.vocabulary - len(SPECIAL))]
            Path(name).write_text("\n".join([*SPECIAL, *words]))
        wanted = 4 * MICRO_BATCHES * self.rows * self.length
        documents = 1 + 2 * wanted // (self.sentences * sum(self.sentence_words))
        lengths = rng.integers(*self.sentence_words, size=(documents, self.sentences))
        stock = np.array(words)
        texts = ([" ".join(rng.choice(stock, length)) for length in row] for row in lengths)
        (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
        files = list_files([str(folder / "text.jsonl")], "the benchmark")
        write_index(IndexJob("the benchmark", files, load_tokenizer(name)), folder / "data")
        return name


BASE = {"layers": 12, "hidden_size": 768, "heads": 12}
BERT = {"family": "bert", "masking": {"unit": "token"}}
SMILES = BERT | {"layers": 8, "hidden_size": 512, "heads": 8, "sentence_order": False}
BLT = {
    "family": "blt",
    "layers": 25,
    "hidden_size": 2048,
    "heads": 16,
    "local": {"hidden_size": 1024, "heads": 16, "decoder_layers": 9},
    "ngrams": {"rows": 50_002},
    "patching": {"mode": "space"},
}
WORKLOADS = {
    "gpt": Workload({"family": "gpt"} | BASE, 50304, 16, 2048, "bf16", 15, 1, (500, 4000)),
    "bert": Workload(BERT | BASE | {"short_rows": 0.1}, 32000, 62, 512, "fp16", 20, 1000, (10, 40)),
    "smiles": Workload(SMILES, 2368, 512, 128, "bf16", 60, 1, (18, 68)),
    "blt": Workload(BLT, None, 1, 2048, "bf16", 10, 1, (50_000, 60_000)),
}
