"""The sidecar `PREFIX.megalm.json`, which records how an indexed dataset was made.

Megatron-LM's datasets have none. The field names of the classes here are the keys in that file.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError

# Version 2 is written only for a dataset with conversations. A megalm that knows no loss masks then
# refuses it, and does not score all of its tokens.
FORMAT_VERSION = 2
_PLAIN_TEXT_VERSION = 1


@dataclass(frozen=True)
class RecordedTokenizer:
    """The facts by which a sidecar recognises the tokenizer that made its dataset."""

    name: str  # the absolute path, if it is local
    fingerprint: str  # a digest of its vocabulary
    cuts: str  # its `rules_fingerprint`: a digest of rules such as lower-casing and merges

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> Self:
        path = Path(tokenizer.name)
        name = str(path.absolute()) if path.exists() else tokenizer.name
        return cls(name, tokenizer.fingerprint, tokenizer.rules_fingerprint)

    def difference(self, other: Self) -> str | None:
        """Return a phrase on how this tokenizer differs from `other`, or None if they match."""
        if self.fingerprint != other.fingerprint:
            return f"the tokenizer {self.name}, whose vocabulary differs from that of {other.name}"
        if self.cuts != other.cuts:
            return (
                f"the tokenizer {self.name}, set to tokenize differently from {other.name} "
                "(in letter case, accents, spaces or merges)"
            )
        return None


class InputRange(NamedTuple):
    """A range of bytes of a raw file that went into a dataset."""

    file: str  # a digest of the file's size and its first bytes, which a copy shares
    key: str | None  # the key or column that was read; None if it was detected, and so may be any
    start: int
    stop: int

    def overlaps(self, other: "InputRange") -> bool:
        """Return whether both ranges may have given some of the same text."""
        may_be_same_key = self.key == other.key or None in (self.key, other.key)
        has_common_bytes = self.start < other.stop and other.start < self.stop
        return self.file == other.file and may_be_same_key and has_common_bytes

    def is_continued_by(self, other: "InputRange") -> bool:
        return self.file == other.file and self.key == other.key and self.stop == other.start


def join_adjacent(inputs: Iterable[InputRange]) -> tuple[InputRange, ...]:
    """Return the ranges, with each one that continues its predecessor merged into it."""
    joined: list[InputRange] = []
    for input_range in inputs:
        if joined and joined[-1].is_continued_by(input_range):
            joined[-1] = joined[-1]._replace(stop=input_range.stop)
        else:
            joined.append(input_range)
    return tuple(joined)


@dataclass(frozen=True)
class Sidecar:
    """The content of a dataset's sidecar file."""

    tokenizer: RecordedTokenizer
    options: dict[str, Any]  # the fields of `IndexOptions`
    counts: dict[str, Any]  # from `DatasetStatistics.counts`
    # Under `megalm preprocess --shard`: the shard's "index", the shards' "count", and digests of
    # the "input" and the "settings" that they share.
    shard: dict[str, Any] | None = None
    origin: str | None = None  # a digest of the command's input paths, or a run's `source_origin`
    inputs: tuple[InputRange, ...] = ()
    chat_template: str | None = None  # its digest, if it rendered or refused any record
    framing_ids: tuple[int, ...] = ()  # the special ids that the documents' hashes leave out
    end_id: int | None = None  # of the end token that was appended; older sidecars do not record it

    @staticmethod
    def path(prefix: Path) -> Path:
        return Path(f"{prefix}.megalm.json")

    @classmethod
    def read(cls, prefix: Path) -> Self | None:
        """Return a dataset's sidecar, or None if it is missing or left from an earlier dataset.

        Raise `UserError` if the file is unreadable, or was written by a newer megalm.
        """
        path = cls.path(prefix)
        if not path.exists():
            return None
        try:
            record = json.loads(path.read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise UserError(f"{prefix} was written by a newer megalm. Upgrade to read it.")
            sidecar = cls(
                tokenizer=RecordedTokenizer(**record["tokenizer"]),
                options=record["options"],
                counts=record["counts"],
                shard=record["shard"],
                origin=record.get("origin"),
                inputs=tuple(InputRange(*fields) for fields in record.get("inputs", ())),
                chat_template=record.get("chat_template"),
                framing_ids=tuple(record.get("framing_ids", ())),
                end_id=record.get("end_id"),
            )
            return None if sidecar._is_stale(prefix) else sidecar
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{path} is unreadable. Delete it, or preprocess again.") from None

    def as_companion_file(self, prefix: Path) -> dict[Path, str]:
        """Return the file's path and its text, as `BinIdxWriter.commit` takes them."""
        version = FORMAT_VERSION if self.counts.get("conversations") else _PLAIN_TEXT_VERSION
        record = {"format_version": version} | asdict(self)
        if self.chat_template is None:
            del record["chat_template"]
        return {self.path(prefix): json.dumps(record, indent=1)}

    def check_tokenizer(self, tokenizer: Tokenizer, dataset_name: str, setting: str) -> None:
        """Raise `UserError` unless `tokenizer` made the dataset.

        `setting` is the config key or flag that names the tokenizer, for the message.
        """
        if difference := self.tokenizer.difference(RecordedTokenizer.from_tokenizer(tokenizer)):
            raise UserError(
                f"{dataset_name} was made with {difference}. Set {setting} to match, or preprocess "
                "again."
            )

    def check_loss_masks(self, prefix: Path, has_conversations: bool) -> None:
        """Raise `UserError` if the dataset was made of conversations, and its .idx shows none."""
        if self.counts.get("conversations") and not has_conversations:
            raise UserError(
                f"{prefix}.idx has lost the mark of its conversations, so all of their tokens "
                "would be scored. Copy or preprocess it again."
            )

    def _is_stale(self, prefix: Path) -> bool:
        """Return whether the dataset at `prefix` has other counts than this sidecar records."""
        try:
            reader = BinIdxReader(prefix)
        except UserError:
            return False  # the code that opens the dataset will report the damage
        return (
            self.counts["documents"] != reader.documents
            or self.counts["sequences"] != reader.sequences
            or self.counts["tokens"] != reader.tokens
        )
