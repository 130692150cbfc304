"""Texts and tokenizers of two languages, and a run that is adapted from one to the other."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.helpers import train, write_config

WORDS = {
    "english": ["the", "boat", "sails", "down", "a", "river", "by", "night"],
    "swedish": ["båten", "seglar", "nerför", "älven", "på", "natten", "höst"],
}
END = "<|endoftext|>"


def texts(language, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[language], rng.integers(4, 9))) for _ in range(30)]


def write_texts(directory, language, seed):
    file = directory / f"{language}{seed}.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(language, seed)))
    return str(file)


def write_tokenizer(directory, language):
    """Write a byte-level BPE that has a token for each word of one language."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=[END, "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts(language, 0), trainer)
    file = directory / f"{language}-tokenizer.json"
    tokenizer.save(str(file))
    return file


def published_and_adapted(directory):
    """Return an English run, and the config and overrides that give it a Swedish vocabulary."""
    file = write_config(directory, "gpt")
    held_out = [write_texts(directory, language, 2) for language in WORDS]
    shared = f"data.validation={json.dumps(held_out)}", "data.split=100,0,0", "model.layers=2"
    published = train(
        file,
        *shared,
        f"run.dir={directory}/published",
        f"tokenizer.name={write_tokenizer(directory, 'english')}",
        f"data.blend={write_texts(directory, 'english', 1)}",
        "data.seq_length=2048",
        "train={global_batch_size: 1, micro_batch_size: 1}",
        "model.isolate_documents=true",
    )
    adapted = (
        file,
        *shared,
        f"train.init_from={published}",
        f"tokenizer.name={write_tokenizer(directory, 'swedish')}",
        f"data.blend={write_texts(directory, 'swedish', 1)}",
        "data.seq_length=48",
        "train={global_batch_size: 4, micro_batch_size: 2}",
    )
    return published, adapted
