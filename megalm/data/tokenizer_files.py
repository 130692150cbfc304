"""Finding and reading a tokenizer: a file, a folder, a hub name or a built-in one."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from megalm import hub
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


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in hub.TOKENIZER_FILES)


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
    if smiles.is_vocabulary(pieces):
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
        case ".json" if file.name.endswith("vocab.json"):
            raise UserError(f"{file} needs its merges. Name their folder, or use --merge-file.")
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
    if pieces := _smiles_vocabulary(folder):
        return FastTokenizer(name, smiles.backend_of(pieces), {})
    settings = _settings(folder / "tokenizer_config.json")
    names_a_class = "tokenizer_class" in settings or (folder / "config.json").exists()
    if (folder / "tokenizer.json").exists():
        tokenizer = _from_file(folder / "tokenizer.json", name)
        if not (names_a_class and _is_overruled(tokenizer, settings)):
            return tokenizer
    elif not names_a_class:
        if (folder / "tokenizer.model").exists():
            return _from_file(folder / "tokenizer.model", name)
        if (folder / "vocab.txt").exists():
            return from_vocabulary(folder / "vocab.txt", settings.get("do_lower_case"))
        if all((folder / file).exists() for file in ("vocab.json", "merges.txt")):
            return bpe_from_vocabulary(folder / "vocab.json", folder / "merges.txt")
        raise UserError(f"{name} holds no tokenizer.json, tokenizer.model or vocab.txt.")
    elif not any(any(folder.glob(pattern)) for pattern in ("vocab.*", "*.model")):
        raise UserError(f"{name} describes a model, but holds no vocabulary.")
    from transformers import AutoTokenizer  # slow to import, and most folders do without it

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    declared = {role: getattr(loaded, f"{role}_token") for role in USUAL_SPELLINGS}
    return FastTokenizer(name, loaded.backend_tokenizer, declared)


def _is_overruled(tokenizer: Tokenizer, settings: dict[str, Any]) -> bool:
    """Whether `transformers` would follow settings that the tokenizer.json does not share."""
    definition = json.loads(tokenizer.serialize())
    parts = (definition["normalizer"] or {}) | (definition["pre_tokenizer"] or {})
    own = {key: parts.get(key) for key in ("strip_accents", "add_prefix_space") if key in parts}
    if "lowercase" in parts:
        own["do_lower_case"] = parts["lowercase"]
    named = [settings.get(f"{role}_token") for role in USUAL_SPELLINGS]
    named += settings.get("added_tokens_decoder", {}).values()
    spellings = {token["content"] if isinstance(token, dict) else token for token in named if token}
    differs = any(settings.get(key, value) != value for key, value in own.items())
    return differs or not spellings <= set(tokenizer.pieces)


def _settings(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text(encoding="utf-8-sig")) if file.exists() else {}


def _smiles_vocabulary(folder: Path) -> list[str] | None:
    """MoLFormer's folder names a class in its own code, which only applies the pattern."""
    settings = folder / "tokenizer_config.json"
    if not settings.exists() or b"molformer" not in settings.read_bytes().lower():
        return None
    if (folder / "tokenizer.json").exists():
        ids = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    elif (folder / "vocab.json").exists():
        ids = json.loads((folder / "vocab.json").read_bytes())
    else:
        return from_vocabulary(folder / "vocab.txt").pieces
    is_dense = isinstance(ids, dict) and sorted(ids.values()) == list(range(len(ids)))
    return sorted(ids, key=ids.get) if is_dense and smiles.is_vocabulary(ids) else None


def _declared_roles(folder: Path) -> dict[str, str]:
    declared = {}
    for file in (folder / name for name in _ROLE_FILES):
        settings = _settings(file)
        for role in USUAL_SPELLINGS:
            if token := settings.get(f"{role}_token"):
                declared[role] = token["content"] if isinstance(token, dict) else token
    return declared


def _from_hub(name: str, download: bool) -> Path:
    looks_like_a_path = name.startswith(("/", ".", "~", "$")) or name.count("/") > 1
    if looks_like_a_path or name.lower().endswith((".json", ".txt", ".model")):
        raise UserError(f"The tokenizer {name} does not exist.")
    try:
        return hub.download(name, [*hub.TOKENIZER_FILES, hub.CONFIG], offline=not download)
    except UserError as error:
        raise UserError(f"The tokenizer {error}") from None
