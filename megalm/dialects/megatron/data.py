"""Translates Megatron-LM's flags for the tokenizer and the data.

`flags[name]` gives a flag's value or Megatron-LM's default, and counts the flag as applied; `in`
and `peek` do not count it. `choose` looks the value up in a table. `set` writes megalm's keys into
`flags.translation.native`, and skips a None. `note` adds a remark for the user. `refuse` does not
raise: the refusals are reported together at the end.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from megalm.config.layer import round_up
from megalm.config.model import BYTE_IDS, BYTE_TOKENIZER
from megalm.config.paths import DEMO_TEXT, expand_name
from megalm.data.paths import indexed_prefix
from megalm.data.readers.input_files import is_url
from megalm.data.remote import is_spelt_as_raw_files
from megalm.dialects.megatron.flags import TrackedFlags
from megalm.dialects.megatron_tokenizer import (
    PUBLISHED_VOCABULARIES,
    SENTENCEPIECE_TYPES,
    is_misplaced_vocabulary,
)
from megalm.errors import UserError

_GPT2 = "GPT2BPETokenizer"
_NULL = "NullTokenizer"
_TOKENIZER_TYPES = (*PUBLISHED_VOCABULARIES, *SENTENCEPIECE_TYPES, "HuggingFaceTokenizer", _NULL)
_WORDPIECE_PREFIXES = {
    "BertWordPieceLowerCase": "wordpiece-uncased",
    "BertWordPieceCase": "wordpiece-cased",
}
# The native key of each split, under its name in flags such as `--valid-data-path`.
_SPLIT_KEYS = {"train": "data.blend", "valid": "data.validation", "test": "data.test"}


def translate(flags: TrackedFlags, family: str) -> None:
    """Translate the tokenizer, the padding of its vocabulary, and the sources."""
    _translate_tokenizer(flags, family)
    _translate_sources(flags)
    if flags.peek("dataloader-type") not in (None, ["single"], ["cyclic"]):
        flags.refuse("dataloader-type", "megalm supports only single or cyclic")
    if family == "gpt":
        # Megatron-LM reads an indexed dataset as it is stored. Only raw text needs an EOS added.
        blend = flags.translation.native.get("data.blend", [])
        flags.set({"model.rows.append_end": any(map(_is_raw_text, blend))})
        # An override of `data.blend` drops the keys in `tied_to_blend`.
        flags.translation.tied_to_blend.append("model.rows.append_end")


def _is_raw_text(source: str) -> bool:
    """Return whether a source is text, and not an indexed dataset.

    A URL, and a path that is not on this machine, count as text if they have the extension of a
    text file, or are spelt as a glob or a folder.
    """
    if source == DEMO_TEXT:
        return True
    with suppress(UserError):
        if not is_url(expand_name(source, "data.blend")):
            return indexed_prefix(source, "data.blend") is None
    path = source.partition("?")[0]
    return is_spelt_as_raw_files(path) or path.endswith("/")


def _translate_tokenizer(flags: TrackedFlags, family: str) -> None:
    """Set `tokenizer.name`, and the multiple to which Megatron-LM pads the vocabulary."""
    multiple = 1
    if not flags["no-pad-vocab-size"]:
        multiple = flags["make-vocab-size-divisible-by"] * flags["tensor-model-parallel-size"]
    flags.set({"model.vocab_multiple": multiple})
    tokenizer_type = "BertWordPieceLowerCase" if family == "bert" else _GPT2
    if "tokenizer-type" in flags:
        tokenizer_type = flags.choose("tokenizer-type", {name: name for name in _TOKENIZER_TYPES})
    if tokenizer_type == _NULL:
        _translate_null_tokenizer(flags, vocab_multiple=multiple or 1)
    else:
        flags.set({"tokenizer.name": _tokenizer_name(flags, tokenizer_type)})
    if tokenizer_type == "BertWordPieceCase":
        flags.note(
            "Different on purpose: Megatron-LM adds 100 unused <extra_id> tokens to a "
            "BertWordPieceCase vocabulary. For its size, give --padded-vocab-size"
        )


def _tokenizer_name(flags: TrackedFlags, tokenizer_type: str) -> str | None:
    """Return the `tokenizer.name` for any `--tokenizer-type` but `NullTokenizer`.

    If the flags lack a file that the type needs, refuse them and return None or an invalid name.
    """
    if tokenizer_type not in PUBLISHED_VOCABULARIES:
        name = flags["tokenizer-model"]
        if not name:
            flags.refuse("tokenizer-type", "it needs --tokenizer-model")
        elif tokenizer_type in SENTENCEPIECE_TYPES and not name.endswith(".model"):
            return f"sentencepiece:{name}"
        return name
    vocab_file = flags["vocab-file"]
    if tokenizer_type in _WORDPIECE_PREFIXES and vocab_file:
        return f"{_WORDPIECE_PREFIXES[tokenizer_type]}:{vocab_file}"
    if tokenizer_type == _GPT2:
        merge_file = flags["merge-file"]
        if bool(vocab_file) != bool(merge_file):
            flags.translation.refusals.append(f"{_GPT2} needs both --vocab-file and --merge-file")
        if vocab_file or merge_file:
            return f"bpe:{vocab_file},{merge_file}"
    name = flags["tokenizer-model"] or PUBLISHED_VOCABULARIES[tokenizer_type]
    if "tokenizer-type" in flags and is_misplaced_vocabulary(tokenizer_type, name):
        flags.refuse("tokenizer-model", f"{tokenizer_type} takes its vocabulary in --vocab-file")
    return name


def _translate_null_tokenizer(flags: TrackedFlags, vocab_multiple: int) -> None:
    """Translate `NullTokenizer`, which has ids and no text. Mock data is read as bytes instead."""
    vocab_size = flags["vocab-size"]
    if not vocab_size:
        flags.refuse("tokenizer-type", "it needs --vocab-size")
    elif flags["mock-data"]:
        padded_size = flags["padded-vocab-size"] or round_up(vocab_size, vocab_multiple)
        if padded_size < BYTE_IDS:
            flags.refuse("vocab-size", f"mock data needs at least {BYTE_IDS} tokens")
        flags.set({"tokenizer.name": BYTE_TOKENIZER, "model.vocab_size": padded_size})
    else:
        eos_id = flags["null-tokenizer-eod-id"]
        name = f"ids:{vocab_size}" if eos_id is None else f"ids:{vocab_size},{eos_id}"
        flags.set({"tokenizer.name": name})


def _translate_sources(flags: TrackedFlags) -> None:
    """Translate the data: mock data, a blend for each split, or one that `--split` divides."""
    _refuse_second_source_flag(flags)
    if flags["mock-data"]:
        flags.set({"data.blend": [DEMO_TEXT], "data.split": "1,1,1"})
        flags.translation.tied_to_blend.append("data.split")
        flags.note("Approximated: --mock-data; the run repeats a short built-in text")
        return
    blends = _blends_by_split(flags)
    if any(blends.values()):
        flags.set({_SPLIT_KEYS[split]: blend for split, blend in blends.items() if blend})
        flags.set({"data.split": "100,0,0"})
        flags.translation.tied_to_blend.append("data.split")
        return
    blend = _read_file(flags, "data-args-path") if flags["data-args-path"] else flags["data-path"]
    # Scripts pass the split with its quotes, and Megatron-LM looks only for the numbers.
    shares = ",".join(re.findall(r"[\d.]+", flags["split"]))
    flags.set({"data.blend": _as_words(blend) if blend else None, "data.split": shares})


def _refuse_second_source_flag(flags: TrackedFlags) -> None:
    """Refuse flags that name the data in two ways. The three per-split paths count as one way."""
    whole_data_flags = ["mock-data", "data-path", "data-args-path", "per-split-data-args-path"]
    split_flags = [f"{split}-data-path" for split in _SPLIT_KEYS]
    ways = [name for name in whole_data_flags if flags[name]]
    given_split_flags = [name for name in split_flags if flags[name]]
    ways += given_split_flags[:1]
    if len(ways) > 1:
        flags.refuse(ways[0], f"--{ways[1]} names the data too. Give one of them")


def _blends_by_split(flags: TrackedFlags) -> dict[str, list[str] | None]:
    """Return the blends of "train", "valid" and "test". A split without one is None or absent.

    They come from the JSON file of `--per-split-data-args-path`, or else from flags such as
    `--train-data-path`.
    """
    name = "per-split-data-args-path"
    if flags[name]:
        try:
            blends = json.loads(_read_file(flags, name) or "{}")
            return {split: _as_words(blends[split]) for split in _SPLIT_KEYS if blends.get(split)}
        except (ValueError, AttributeError, TypeError):
            flags.refuse(name, "expected JSON with train, valid and test")
    return {split: flags[f"{split}-data-path"] for split in _SPLIT_KEYS}


def _as_words(blend: str | list[str]) -> list[str]:
    """Return a blend's weights and paths as a list of words."""
    return blend.split() if isinstance(blend, str) else [str(item) for item in blend]


def _read_file(flags: TrackedFlags, name: str) -> str:
    """Return the text of the file that a flag names, or refuse the flag and return no text."""
    try:
        return Path(flags[name]).read_text(encoding="utf-8-sig")
    except OSError as error:
        flags.refuse(name, f"cannot read it: {error.strerror}")
    except UnicodeError:
        flags.refuse(name, "cannot read it: it is not UTF-8")
    return ""
