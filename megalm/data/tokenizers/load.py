"""Finding and reading a tokenizer: a built-in one, a file, a folder or a name on the hub.

A piece is an entry of the vocabulary. A role is the job of a special token, such as `eos`. The last
argument of a tokenizer's constructor maps roles to the pieces that its files declare for them, and
is `{}` if they declare none. A folder's settings are its tokenizer_config.json and the like.

A tokenizer's `fingerprint` is a hash of its pieces. Its `rules_fingerprint` is a hash of the ids of
a fixed text, and so also shows rules such as lower-casing. A vocab.txt is bare if no setting says
whether to lower-case. That is then guessed, and the tokenizer's `vocabulary_file` is set to the
file, so that the guess can be corrected. A tokenizer that `transformers` reads never has it set.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from megalm import hub
from megalm.config.model import BYTE_TOKENIZER
from megalm.config.paths import expand_name, expand_path
from megalm.data import demo
from megalm.data.cache import Cache
from megalm.data.tokenizers import smiles
from megalm.data.tokenizers.base import BertNormalization, Tokenizer
from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.folder_settings import (
    PRESERVED_SETTINGS,
    SENTENCEPIECE_FILES,
    SETTINGS_FILES,
    apply_folder_settings,
    read_declared_roles,
    read_settings_file,
    settings_may_change_ids,
)
from megalm.data.tokenizers.from_transformers import TokenizerRequest, load_with_transformers
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megalm.data.tokenizers.unigram_scores import read_exactly
from megalm.errors import UserError

TOKENIZER_FOLDER = "tokenizer"  # where a run and each of its checkpoints save their tokenizer
_CHECKPOINT_MANIFEST = "manifest.json"

# A name such as `sentencepiece:FILE` says how to read its files, which may then have any name.
_PREFIXED_NAME = re.compile(r"(bpe|wordpiece-cased|wordpiece-uncased|sentencepiece|ids):(.+)")
# The settings in a folder apply to a file in it only if the file has one of these names.
_STANDARD_FILES = ("tokenizer.json", "tokenizer.model")
# These classes of `transformers` use tokenizer.json as it is.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def load_tokenizer(name: str, *, download: bool = True) -> Tokenizer:
    """Return the tokenizer that a user has named, in any form that `tokenizer.name` takes.

    Without `download`, a name on the hub is only looked for in the hub's local cache.
    """
    if name == BYTE_TOKENIZER:
        return ByteTokenizer()
    if name in demo.TOKENIZERS:
        return FastTokenizer(name, demo.TOKENIZERS[name](), {})
    if match := _PREFIXED_NAME.fullmatch(name):
        with explain_tokenizer_errors(name):
            return _load_prefixed(name, kind=match[1], arguments=match[2])
    name = expand_name(name, "tokenizer.name")
    path = Path(name)
    if not path.exists():
        path = _from_hub(name, download)
    return open_tokenizer(path, name, is_copy=_is_saved_by_a_run(path))


def fetch_tokenizer(name: str, cache: Cache) -> Tokenizer:
    """Return the named tokenizer as `load_tokenizer` does, but keep one from the hub in `cache`.

    Other ranks and later runs then need no network.
    """
    is_built_in = name in (BYTE_TOKENIZER, *demo.TOKENIZERS)
    if (
        is_built_in
        or _PREFIXED_NAME.fullmatch(name)
        or expand_path(name, "tokenizer.name").exists()
    ):
        return load_tokenizer(name)
    # The two lists say what a saved copy holds, so a change to either makes a new copy.
    key = [expand_name(name, "tokenizer.name"), PRESERVED_SETTINGS, SENTENCEPIECE_FILES]
    folder = cache.entry("tokenizer", key, lambda target: load_tokenizer(name).save(target))
    return open_tokenizer(folder, name)


def open_tokenizer(path: Path, name: str, *, is_copy: bool = True) -> Tokenizer:
    """Return the tokenizer in a file or folder. Messages call it `name`.

    `is_copy` says that `Tokenizer.save` wrote the folder. Its tokenizer.json is then read as it is,
    and not through `transformers`, so that the copy gives the ids of its original. A folder with a
    model's config.json is never such a copy.
    """
    with explain_tokenizer_errors(name):
        if path.is_dir():
            is_model_folder = (path / hub.CONFIG).exists()
            tokenizer = _load_folder(path, name, is_copy=is_copy and not is_model_folder)
            apply_folder_settings(path, tokenizer)
            return tokenizer
        tokenizer = _load_file(path, name)
        if path.name in _STANDARD_FILES:
            apply_folder_settings(path.parent, tokenizer)
        return tokenizer


def has_tokenizer(folder: Path) -> bool:
    """Return whether the folder has any file that belongs to a tokenizer."""
    return any(any(folder.glob(pattern)) for pattern in hub.TOKENIZER_FILES)


@contextmanager
def explain_tokenizer_errors(name: str) -> Iterator[None]:
    """Turn any error in the block into a `UserError` that names the tokenizer."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception
        raise UserError(f"Cannot read the tokenizer {name}: {error}") from None


def have_same_files(folder: Path, other_folder: Path) -> bool:
    """Return whether two folders can be read, and hold files of the same names and content."""

    def contents(path: Path) -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in path.iterdir()}

    try:
        return contents(folder) == contents(other_folder)
    except OSError:
        return False


def _is_saved_by_a_run(path: Path) -> bool:
    """Return whether the path is a checkpoint's tokenizer, or its run's copy of the same files."""
    if path.name != TOKENIZER_FOLDER:
        return False
    if (path.parent / _CHECKPOINT_MANIFEST).is_file():
        return True
    checkpoint_copies = path.parent.glob(f"checkpoints/step_*/{TOKENIZER_FOLDER}")
    return any(have_same_files(path, folder) for folder in checkpoint_copies)


def _from_hub(name: str, download: bool) -> Path:
    """Return the local folder with the tokenizer files of a model on the Hugging Face hub.

    Raise `UserError` if `name` looks like a local path, or if the hub does not provide the model.
    Without `download`, only the hub's local cache is searched.
    """
    looks_like_a_path = name.startswith(("/", ".", "~", "$")) or name.count("/") > 1
    if looks_like_a_path or name.lower().endswith((".json", ".txt", ".model")):
        raise UserError(f"The tokenizer {name} does not exist.")
    patterns = [*hub.TOKENIZER_FILES, *hub.PROMPTING_FILES, hub.CHAT_TEMPLATES, hub.CONFIG]
    try:
        return hub.download(name, patterns, offline=not download)
    except UserError as error:
        raise UserError(f"The tokenizer {error}") from None


# Names with a prefix


def _load_prefixed(name: str, kind: str, arguments: str) -> Tokenizer:
    """Return the tokenizer of a name that has the form `kind:arguments`."""
    if kind == "ids":
        # The arguments are `SIZE` or `SIZE,EOS`.
        return _id_tokenizer(name, *map(int, arguments.split(",", 1)))
    file_names = arguments.split(",") if kind == "bpe" else [arguments]
    files = [expand_path(file_name, "tokenizer.name") for file_name in file_names]
    for file in files:
        if not file.is_file():
            raise UserError(f"The tokenizer's file {file} does not exist.")
    if kind == "sentencepiece":
        return SentencePieceTokenizer(arguments, files[0], {})
    if kind == "bpe":
        if len(files) != 2:
            raise UserError(f"The tokenizer {name} must have the form bpe:VOCABULARY,MERGES.")
        return load_bpe_files(*files)
    return load_vocabulary_file(files[0], lowercase=kind == "wordpiece-uncased")


def _id_tokenizer(name: str, size: int, eos: int | None = None) -> FastTokenizer:
    """Return a tokenizer whose pieces are the ids in digits, like Megatron-LM's `NullTokenizer`.

    It is for indexed data whose tokenizer is not at hand. By default the last id is EOS.
    """
    if eos is None:
        eos = size - 1
    if not 0 <= eos < size:
        raise ValueError("the end token must be one of its ids")
    # One id takes all other text, so that a run on raw text is refused as mostly unknown.
    unknown = 1 if eos == 0 else 0
    special_pieces = {eos: "<|endoftext|>", unknown: "<unk>"}
    vocabulary = {special_pieces.get(token, str(token)): token for token in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<|endoftext|>"])
    return FastTokenizer(name, backend, {})


# Single files


def _load_file(file: Path, name: str) -> Tokenizer:
    """Return the tokenizer in a .json, .model or .txt file."""
    match file.suffix.lower():
        case ".json" if file.name.endswith("vocab.json"):
            raise UserError(f"{file} needs its merges. Name their folder, or use --merge-file.")
        case ".json":
            return _load_json_file(file, name)
        case ".model":
            return SentencePieceTokenizer(name, file, _roles_beside(file))
        case ".txt":
            return load_vocabulary_file(file)
    raise UserError(f"{file} is not a tokenizer: expected a tokenizer.json, .model or vocab.txt.")


def _load_json_file(file: Path, name: str) -> FastTokenizer:
    backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    return FastTokenizer(name, backend, _roles_beside(file))


def _roles_beside(file: Path) -> dict[str, str]:
    """Return the roles that the file's folder declares, if the file has a standard name."""
    return read_declared_roles(file.parent) if file.name in _STANDARD_FILES else {}


def load_bpe_files(vocabulary: Path, merges: Path) -> Tokenizer:
    """Return the byte-level BPE of a vocab.json and a merges.txt."""
    bpe = ByteLevelBPETokenizer(str(vocabulary), str(merges))
    if bpe.token_to_id("<|endoftext|>") is not None:
        bpe.add_special_tokens(["<|endoftext|>"])
    return FastTokenizer(str(vocabulary), tokenizers.Tokenizer.from_str(bpe.to_str()), {})


def load_vocabulary_file(file: Path, lowercase: bool | None = None) -> FastTokenizer:
    """Return the tokenizer of a vocab.txt, which is WordPiece or, by its special tokens, SMILES.

    If `lowercase` is true, WordPiece also strips accents, as Google's original does. If `lowercase`
    is None, text is lower-cased only if no piece has a capital, and then loses its accents only if
    no piece has an accent. Raise `UserError` if the file has the special tokens of neither kind.
    """
    lines = file.read_text("utf-8-sig").rstrip().split("\n")
    pieces = [line.rstrip(" \t") for line in lines]
    if smiles.is_vocabulary(pieces):
        return FastTokenizer(str(file), smiles.build_backend(pieces), {})
    missing = [piece for piece in ("[UNK]", "[CLS]", "[SEP]") if piece not in pieces]
    if missing:
        raise UserError(
            f"{file} is not a vocabulary: it lacks {', '.join(missing)} for WordPiece, and one of "
            f"{smiles.BOS}, {smiles.EOS} and {smiles.UNKNOWN} for SMILES."
        )

    is_guessed = lowercase is None
    if lowercase is None:
        lowercase, strip_accents = _guess_normalization(pieces)
    else:
        strip_accents = lowercase
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    wordpiece = BertWordPieceTokenizer(vocabulary, lowercase=lowercase, strip_accents=strip_accents)
    tokenizer = FastTokenizer(str(file), tokenizers.Tokenizer.from_str(wordpiece.to_str()), {})
    if is_guessed:
        tokenizer.vocabulary_file = file
    return tokenizer


def _guess_normalization(pieces: list[str]) -> BertNormalization:
    """Return the normalization that the capitals and accents in a vocabulary point to."""
    ordinary_pieces = [piece for piece in pieces if not piece.startswith(("[", "<"))]
    letters = set("".join(ordinary_pieces))
    lowercase = all(letter == letter.lower() for letter in letters)
    decomposed = unicodedata.normalize("NFD", "".join(letters))
    has_accents = any(unicodedata.category(character) == "Mn" for character in decomposed)
    return BertNormalization(lowercase, strip_accents=lowercase and not has_accents)


def with_recorded_rules(tokenizer: Tokenizer, rules_fingerprint: str) -> Tokenizer:
    """Return a bare vocab.txt's tokenizer, cased or lower-cased to match `rules_fingerprint`.

    The file does not say which is meant, but preprocessing records the fingerprint beside each
    dataset. Any other tokenizer is returned as it is, and so is one that matches in neither way.
    """
    file = tokenizer.vocabulary_file
    if file is None or tokenizer.rules_fingerprint == rules_fingerprint:
        return tokenizer
    for lowercase in (True, False):
        candidate = load_vocabulary_file(file, lowercase)
        if candidate.rules_fingerprint == rules_fingerprint:
            return candidate
    return tokenizer


def prefer_explicit_casing(tokenizer: Tokenizer, other: Tokenizer) -> Tokenizer:
    """Return `other` if `tokenizer` is a bare vocab.txt of the same pieces, and else `tokenizer`.

    The lower-casing of a bare vocab.txt is only a guess, and `other` may know better.
    """
    if tokenizer.vocabulary_file and tokenizer.fingerprint == other.fingerprint:
        return other
    return tokenizer


# Folders


def _load_folder(folder: Path, name: str, *, is_copy: bool) -> Tokenizer:
    """Return the folder's tokenizer, which gives the ids of `transformers`' `AutoTokenizer`.

    That library is slow to import, so it is only asked where the files alone do not decide the ids.

    Raise `UserError` if the folder has no vocabulary. `is_copy` is as in `open_tokenizer`.
    """
    if (folder / ByteTokenizer.FILE).exists():
        return ByteTokenizer()
    molformer_pieces = _molformer_pieces(folder)
    if molformer_pieces:
        return FastTokenizer(name, smiles.build_backend(molformer_pieces), {})

    settings = read_settings_file(folder / "tokenizer_config.json")
    # `AutoTokenizer` takes its class from these settings, or else from the model's config.json.
    names_a_class = "tokenizer_class" in settings or (folder / hub.CONFIG).exists()
    if (folder / "tokenizer.json").exists():
        if settings.get("tokenizer_class") in _PLAIN_CLASSES or not names_a_class:
            tokenizer = _load_json_folder_directly(folder, name, is_copy=is_copy)
            if tokenizer is not None:
                return tokenizer
        tokenizer_class = None if names_a_class else _PLAIN_CLASSES[0]
        return load_with_transformers(
            name,
            TokenizerRequest(str(folder), tokenizer_class, {}),
            fallback=lambda: _load_json_file(folder / "tokenizer.json", name),
        )

    if names_a_class:
        if not any(any(folder.glob(pattern)) for pattern in ("vocab.*", "*.model")):
            raise UserError(f"{name} describes a model, but holds no vocabulary.")
        return load_with_transformers(name, TokenizerRequest(str(folder), None, {}))
    if (folder / "tokenizer.model").exists():
        return _load_file(folder / "tokenizer.model", name)
    if (folder / "vocab.txt").exists():
        return _load_vocabulary_folder(folder, name, settings)

    if not all((folder / file).exists() for file in ("vocab.json", "merges.txt")):
        raise UserError(f"{name} holds no tokenizer.json, tokenizer.model or vocab.txt.")
    if _has_settings_files(folder):
        return load_with_transformers(name, TokenizerRequest(str(folder), "GPT2Tokenizer", {}))
    return load_bpe_files(folder / "vocab.json", folder / "merges.txt")


def _load_json_folder_directly(folder: Path, name: str, *, is_copy: bool) -> Tokenizer | None:
    """Return the tokenizer in the folder's tokenizer.json, read without `transformers`.

    Return None if `transformers` might build another tokenizer from the folder's settings. That is
    not checked with `is_copy`, which says that `Tokenizer.save` wrote the folder.
    """
    file = folder / "tokenizer.json"
    if is_copy:
        backend = read_exactly(file.read_text(encoding="utf-8-sig"))  # keeps Unigram scores exact
        return FastTokenizer(name, backend, read_declared_roles(folder))
    if settings_may_change_ids(folder):
        return None
    tokenizer = _load_json_file(file, name)
    # `transformers` would make an added token of any declared piece that is not one yet.
    declared_pieces = set(read_declared_roles(folder).values())
    if declared_pieces <= set(tokenizer.added_tokens().values()):
        return tokenizer
    return None


def _load_vocabulary_folder(folder: Path, name: str, settings: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer of a folder that has a vocab.txt and names no class.

    `settings` is the folder's tokenizer_config.json. Where the settings say nothing of case or
    accents, the rules of `load_vocabulary_file` decide, and not the defaults of `BertTokenizer`.
    """
    tokenizer = load_vocabulary_file(folder / "vocab.txt", settings.get("do_lower_case"))
    normalization = tokenizer.bert_normalization
    if normalization is None or not _has_settings_files(folder):  # None for a SMILES vocabulary
        return tokenizer
    guesses = {
        "do_lower_case": normalization.lowercase,
        "strip_accents": normalization.strip_accents,
    }
    missing = {key: value for key, value in guesses.items() if settings.get(key) is None}
    return load_with_transformers(name, TokenizerRequest(str(folder), "BertTokenizer", missing))


def _has_settings_files(folder: Path) -> bool:
    return any((folder / file).exists() for file in (*SETTINGS_FILES, "added_tokens.json"))


def _molformer_pieces(folder: Path) -> list[str] | None:
    """Return the pieces of a MoLFormer tokenizer's folder, or None for any other folder.

    MoLFormer is a model of molecules. Its folder names a class in remote code, which need not be
    run, as it does no more than split text by the SMILES pattern.
    """
    settings_file = folder / "tokenizer_config.json"
    if not settings_file.exists() or b"molformer" not in settings_file.read_bytes().lower():
        return None
    if (folder / "tokenizer.json").exists():
        ids = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    elif (folder / "vocab.json").exists():
        ids = json.loads((folder / "vocab.json").read_bytes())
    else:
        return load_vocabulary_file(folder / "vocab.txt").pieces
    has_every_id = isinstance(ids, dict) and sorted(ids.values()) == list(range(len(ids)))
    if has_every_id and smiles.is_vocabulary(ids):
        return sorted(ids, key=ids.get)
    return None
