"""Finding and reading a tokenizer: a file, a folder, a hub name or a built-in one."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from megalm.config.blt import BYTE_TOKENIZER
from megalm.config.paths import expand_name, expand_path
from megalm.data import demo, smiles
from megalm.data.cache import Cache
from megalm.data.tokenizer import (
    USUAL_SPELLINGS,
    ByteTokenizer,
    FastTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from megalm.errors import UserError

_ROLE_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_HUB_FILES = ["tokenizer*", "vocab.*", "merges.txt", "*.model", "config.json", *_ROLE_FILES]


def load_tokenizer(name: str, *, download: bool = True) -> Tokenizer:
    if name == BYTE_TOKENIZER:
        return ByteTokenizer()
    if name in demo.TOKENIZERS:
        return FastTokenizer(name, demo.TOKENIZERS[name](), {})
    path = Path(name := expand_name(name, "the tokenizer"))
    return open_tokenizer(path if path.exists() else _from_hub(name, download), name)


def fetch_tokenizer(name: str, cache: Cache) -> Tokenizer:
    """One from the hub is kept in the cache, so that other ranks and later runs need no network."""
    if name in (BYTE_TOKENIZER, *demo.TOKENIZERS) or expand_path(name, "the tokenizer").exists():
        return load_tokenizer(name)
    key = [expand_name(name, "the tokenizer")]
    return open_tokenizer(
        cache.entry("tokenizer", key, lambda to: load_tokenizer(name).save(to)), name
    )


def open_tokenizer(path: Path, name: str) -> Tokenizer:
    with reading_tokenizer(name):
        return _from_folder(path, name) if path.is_dir() else _from_file(path, name)


@contextmanager
def reading_tokenizer(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception
        raise UserError(f"Cannot read the tokenizer {name}: {error}") from None


def from_vocabulary(file: Path, lowercase: bool | None = None) -> Tokenizer:
    """WordPiece or SMILES, by its special tokens.

    If told, WordPiece folds letter case and accents together, as BERT's own does. Otherwise it
    folds each only if the vocabulary shows none.
    """
    pieces = [line.rstrip(" \t") for line in file.read_text("utf-8-sig").rstrip().split("\n")]
    if "[CLS]" not in pieces and {smiles.START, smiles.END, smiles.UNKNOWN} <= set(pieces):
        return FastTokenizer(str(file), smiles.backend_of(pieces), {})
    if missing := [piece for piece in ("[UNK]", "[CLS]", "[SEP]") if piece not in pieces]:
        raise UserError(
            f"{file} is not a vocabulary: it lacks {', '.join(missing)} for WordPiece, and one of "
            f"{smiles.START}, {smiles.END} and {smiles.UNKNOWN} for SMILES."
        )
    letters = {c for piece in pieces if not piece.startswith(("[", "<")) for c in piece}
    decomposed = unicodedata.normalize("NFD", "".join(letters))
    accents = lowercase is None and any(unicodedata.category(c) == "Mn" for c in decomposed)
    if lowercase is None:
        lowercase = all(c == c.lower() for c in letters)
    built = BertWordPieceTokenizer(
        {piece: token for token, piece in enumerate(pieces)},
        lowercase=lowercase,
        strip_accents=lowercase and not accents,
    )
    return FastTokenizer(str(file), tokenizers.Tokenizer.from_str(built.to_str()), {})


def bpe_from_vocabulary(vocabulary: Path, merges: Path) -> Tokenizer:
    """GPT-2's two files."""
    built = ByteLevelBPETokenizer(str(vocabulary), str(merges))
    if built.token_to_id("<|endoftext|>") is not None:
        built.add_special_tokens(["<|endoftext|>"])
    return FastTokenizer(str(vocabulary), tokenizers.Tokenizer.from_str(built.to_str()), {})


def _from_file(file: Path, name: str) -> Tokenizer:
    match file.suffix.lower():
        case ".json":
            backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
            beside = _declared_roles(file.parent) if file.name == "tokenizer.json" else {}
            return FastTokenizer(name, backend, beside)
        case ".model":
            beside = _declared_roles(file.parent) if file.name == "tokenizer.model" else {}
            return SentencePieceTokenizer(name, file, beside)
        case ".txt":
            return from_vocabulary(file)
    raise UserError(f"{file} is not a tokenizer: expected a tokenizer.json, .model or vocab.txt.")


def _from_folder(folder: Path, name: str) -> Tokenizer:
    if (folder / ByteTokenizer.FILE).exists():
        return ByteTokenizer()
    for file in ("tokenizer.json", "tokenizer.model"):
        if (folder / file).exists():
            return _from_file(folder / file, name)
    if not any((folder / file).exists() for file in ("tokenizer_config.json", "config.json")):
        if (folder / "vocab.txt").exists():
            return from_vocabulary(folder / "vocab.txt")
        if all((folder / file).exists() for file in ("vocab.json", "merges.txt")):
            return bpe_from_vocabulary(folder / "vocab.json", folder / "merges.txt")
        raise UserError(f"{name} holds no tokenizer.json, tokenizer.model or vocab.txt.")
    if not any(any(folder.glob(pattern)) for pattern in ("vocab.*", "*.model")):
        raise UserError(f"{name} describes a model, but holds no vocabulary.")
    from transformers import AutoTokenizer  # slow to import, and only older layouts need it

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    declared = {role: getattr(loaded, f"{role}_token") for role in USUAL_SPELLINGS}
    return FastTokenizer(name, loaded.backend_tokenizer, declared)


def _declared_roles(folder: Path) -> dict[str, str]:
    declared = {}
    for file in (folder / name for name in _ROLE_FILES):
        settings = json.loads(file.read_text(encoding="utf-8-sig")) if file.exists() else {}
        for role in USUAL_SPELLINGS:
            if token := settings.get(f"{role}_token"):
                declared[role] = token["content"] if isinstance(token, dict) else token
    return declared


def _from_hub(name: str, download: bool) -> Path:
    looks_like_a_path = name.startswith(("/", ".", "~", "$")) or name.count("/") > 1
    if looks_like_a_path or name.lower().endswith((".json", ".txt", ".model")):
        raise UserError(f"The tokenizer {name} does not exist.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(
            snapshot_download(name, allow_patterns=_HUB_FILES, local_files_only=not download)
        )
    except Exception as error:  # the hub client passes on its HTTP library's errors
        if not download:
            raise UserError(f"The tokenizer {name} is not on this machine yet.") from None
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The tokenizer {name} is no file or folder here, and the Hugging Face Hub did not "
            f"provide it ({reason}). Without a network, give the path of a copy."
        ) from None
