"""The tokenizer flags of Megatron-LM's `tools/preprocess_data.py`, for `megalm preprocess`.

A flag either chooses the tokenizer, or is accepted without effect, or is refused with a reason.
"""

import logging
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from megalm.config.paths import expand_path
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import (
    explain_tokenizer_errors,
    load_bpe_files,
    load_tokenizer,
    load_vocabulary_file,
)
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megalm.errors import UserError

log = logging.getLogger(__name__)

_HUGGING_FACE = "HuggingFaceTokenizer"
_GPT2 = "GPT2BPETokenizer"
SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
# The published vocabulary that Megatron-LM takes for each `--tokenizer-type` if no file is given.
PUBLISHED_VOCABULARIES = {
    "BertWordPieceLowerCase": "google-bert/bert-base-uncased",
    "BertWordPieceCase": "google-bert/bert-base-cased",
    _GPT2: "openai-community/gpt2",
}
_TYPES = (_HUGGING_FACE, *SENTENCEPIECE_TYPES, *PUBLISHED_VOCABULARIES)

# The flags that do not change Megatron-LM's output either, each with its `nargs` for argparse.
_WITHOUT_EFFECT: dict[str, Any] = {
    "--chat-template": 1,
    "--chunk-size": 1,
    "--disable-pad-vocab-size": 0,
    "--keep-sequential-samples": 0,
    "--legacy-tokenizer": 0,
    "--log-interval": 1,
    "--make-vocab-size-divisible-by": 1,
    "--max-documents": 1,
    "--no-pad-vocab-size": 0,
    "--null-tokenizer-eod-id": 1,
    "--null-tokenizer-pad-id": 1,
    "--padded-vocab-size": 1,
    "--partitions": 1,
    "--tiktoken-num-special-tokens": 1,
    "--tiktoken-pattern": 1,
    "--tokenizer-hf-include-special-tokens": 0,
    "--tokenizer-hf-no-use-fast": 0,
    "--tokenizer-hf-use-fast": 0,
    "--tokenizer-sentencepiece-legacy": 0,
    "--use-gigatoken": 0,
    "--vocab-extra-ids": 1,
    "--vocab-size": 1,
    "--workers-to-check": "+",
}
_SPACES = "spaces are treated as the SentencePiece model itself says"
# The flags that are refused, each with its `nargs` and the reason.
_REFUSED: dict[str, tuple[Any, str]] = {
    "--find-optimal-num-workers": (0, "--workers is one for each core by default"),
    "--trust-remote-code": (0, "no remote code is run. A tokenizer.json needs none"),
    "--tokenizer-metadata": (1, "name the tokenizer's own files"),
    "--tokenizer-special-tokens": ("+", "add them to the tokenizer, so that training has them too"),
    "--no-tokenizer-sentencepiece-ignore-extra-whitespaces": (0, _SPACES),
    "--disable-tokenizer-sentencepiece-ignore-extra-whitespaces": (0, _SPACES),
}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the tokenizer's flags. Those without effect and the refused ones stay out of the help."""
    group = parser.add_argument_group("the tokenizer")
    group.add_argument(
        "--tokenizer-model",
        "--tokenizer",
        metavar="NAME",
        help="a hub name, folder, tokenizer.json, .model or vocab.txt; or `bytes`",
    )
    group.add_argument(
        "--tokenizer-type",
        metavar="TYPE",
        help=f"one of {', '.join(_TYPES)}; default: by the tokenizer's files. With --vocab-file, "
        "a WordPiece type says whether to lower-case, which is otherwise guessed",
    )
    group.add_argument(
        "--vocab-file",
        "--vocab",
        type=_path,
        help="the vocabulary, for WordPiece, SMILES or GPT-2's BPE",
    )
    group.add_argument(
        "--merge-file", "--merges-file", type=_path, help="the merges, for GPT-2's BPE"
    )
    group.add_argument(
        "--tokenizer-hf-no-include-special-tokens",
        action="store_true",
        help="leave out what the tokenizer puts around each text, such as [CLS] and [SEP]; "
        "`bytes` keeps its start and end tokens",
    )
    group.add_argument("--dataset-impl", choices=("mmap",), help=SUPPRESS)
    hidden_flags = _WITHOUT_EFFECT | {flag: nargs for flag, (nargs, _) in _REFUSED.items()}
    for flag, nargs in hidden_flags.items():
        if nargs:
            group.add_argument(flag, dest=flag, nargs=nargs, help=SUPPRESS)
        else:
            group.add_argument(flag, dest=flag, action="store_true", help=SUPPRESS)


def check_flags(args: Namespace) -> None:
    """Raise `UserError` for a refused flag, and log the given flags that have no effect."""
    for flag, (_, reason) in _REFUSED.items():
        if getattr(args, flag):
            raise UserError(f"{flag} is not supported: {reason}. Leave it out.")
    unused = [flag for flag in _WITHOUT_EFFECT if getattr(args, flag)]
    if unused:
        order = " Documents keep their order." if "--partitions" in unused else ""
        log.info("Without effect here: %s.%s", ", ".join(unused), order)


def tokenizer_from_flags(args: Namespace) -> Tokenizer:
    """Load the tokenizer that the flags name.

    Vocabulary files, where `--tokenizer-type` takes them, win over `--tokenizer-model`.
    """
    tokenizer_type = _tokenizer_type(args)
    used_options = _used_options(args, tokenizer_type)
    _check_options(args, tokenizer_type, used_options)
    if "merge_file" in used_options:
        with explain_tokenizer_errors(f"{args.vocab_file} and {args.merge_file}"):
            return load_bpe_files(args.vocab_file, args.merge_file)
    if "vocab_file" in used_options:
        # Only the WordPiece types say whether to lower-case. None leaves it to the vocabulary.
        is_wordpiece = tokenizer_type in PUBLISHED_VOCABULARIES
        lowercase = "LowerCase" in tokenizer_type if is_wordpiece else None
        with explain_tokenizer_errors(str(args.vocab_file)):
            return load_vocabulary_file(args.vocab_file, lowercase)
    name = args.tokenizer_model or PUBLISHED_VOCABULARIES[tokenizer_type]
    if is_misplaced_vocabulary(tokenizer_type, name):
        raise UserError(f"{tokenizer_type} takes its vocabulary in --vocab-file: {name}.")
    if tokenizer_type in SENTENCEPIECE_TYPES:
        file = expand_path(name, "--tokenizer-model")
        if file.is_file():  # it is a SentencePiece model, whatever its extension
            with explain_tokenizer_errors(name):
                return SentencePieceTokenizer(name, file, {})
    return load_tokenizer(name)


def is_misplaced_vocabulary(tokenizer_type: str, tokenizer_model: str) -> bool:
    """Return whether `--tokenizer-model` names a WordPiece type's vocabulary file.

    The file would be read without the type, which says whether to lower-case.
    """
    states_case = tokenizer_model.startswith(("wordpiece-cased:", "wordpiece-uncased:"))
    is_bare_file = tokenizer_model.lower().endswith(".txt") and not states_case
    return tokenizer_type.startswith("BertWordPiece") and is_bare_file


def _tokenizer_type(args: Namespace) -> str:
    """Return `--tokenizer-type`, given in any case, as Megatron-LM spells it."""
    wanted = args.tokenizer_type or _HUGGING_FACE
    for tokenizer_type in _TYPES:
        if tokenizer_type.lower() == wanted.lower():
            return tokenizer_type
    raise UserError(
        f"--tokenizer-type {args.tokenizer_type} is not supported. Leave it out and name the "
        f"tokenizer with --tokenizer-model, or choose among {', '.join(_TYPES)}."
    )


def _used_options(args: Namespace, tokenizer_type: str) -> list[str]:
    """Return the attributes of `args` from which the tokenizer is loaded."""
    if tokenizer_type in SENTENCEPIECE_TYPES or not (args.vocab_file or args.merge_file):
        return ["tokenizer_model"]
    if tokenizer_type == _GPT2 or (tokenizer_type == _HUGGING_FACE and args.merge_file):
        return ["vocab_file", "merge_file"]
    return ["vocab_file"]


def _check_options(args: Namespace, tokenizer_type: str, used_options: list[str]) -> None:
    """Raise `UserError` if a used option is missing, and warn of one that is given in vain."""
    for option in ("tokenizer_model", "vocab_file", "merge_file"):
        flag = f"--{option.replace('_', '-')}"
        value = getattr(args, option)
        has_default = option == "tokenizer_model" and tokenizer_type in PUBLISHED_VOCABULARIES
        if option in used_options and not value and not has_default:
            raise UserError(f"The tokenizer needs {flag}.")
        if value and option not in used_options:
            log.warning("%s is not used with these flags.", flag)


def _path(text: str) -> Path:
    return Path(text).expanduser()
