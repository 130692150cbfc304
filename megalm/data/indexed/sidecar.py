"""`PREFIX.megalm.json`: what made an indexed dataset. Megatron-LM's datasets have none."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from megalm.data.indexed.pair import PairReader
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TokenizerMark:
    name: str  # a local one's whole path
    fingerprint: str
    cuts: str

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        path = Path(tokenizer.name)
        name = str(path.absolute()) if path.exists() else tokenizer.name
        return cls(name, tokenizer.fingerprint, tokenizer.cuts)

    def difference(self, other: Self) -> str | None:
        if self.fingerprint != other.fingerprint:
            return f"the tokenizer {self.name}, whose vocabulary differs from that of {other.name}"
        if self.cuts != other.cuts:
            return (
                f"the tokenizer {self.name}, set to cut text otherwise than {other.name} does "
                "(in letter case, accents, spaces or merges)"
            )
        return None


class Input(NamedTuple):
    """The bytes of a raw file that went into a dataset."""

    file: str  # a digest of its size and its first bytes
    key: str | None  # None for the evident one, which may be any
    start: int
    stop: int

    def overlaps(self, other: "Input") -> bool:
        is_same_key = self.key == other.key or None in (self.key, other.key)
        is_met = self.start < other.stop and other.start < self.stop
        return self.file == other.file and is_same_key and is_met


def joined(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """With a file's adjoining stretches as one."""
    found: list[Input] = []
    for own in inputs:
        if found and (found[-1].file, found[-1].key, found[-1].stop) == own[:3]:
            own = found.pop()._replace(stop=own.stop)
        found.append(own)
    return tuple(found)


@dataclass(frozen=True)
class Sidecar:
    tokenizer: TokenizerMark
    options: dict[str, Any]
    counts: dict[str, Any]
    shard: dict[str, Any] | None = None  # its index, their count, and digests of their job
    origin: str | None = None  # a digest of where a command's inputs lay
    inputs: tuple[Input, ...] = ()

    @staticmethod
    def file(prefix: Path) -> Path:
        return Path(f"{prefix}.megalm.json")

    @classmethod
    def read(cls, prefix: Path) -> Self | None:
        """None also if another dataset has taken the place of the one that it describes."""
        if not (file := cls.file(prefix)).exists():
            return None
        try:
            record = json.loads(file.read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise UserError(f"{prefix} was written by a newer megalm. Upgrade to read it.")
            mark = TokenizerMark(**record["tokenizer"])
            fields = record["options"], record["counts"], record["shard"], record.get("origin")
            sidecar = cls(mark, *fields, tuple(Input(*own) for own in record.get("inputs", ())))
            return None if sidecar._is_stale(prefix) else sidecar
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{file} is unreadable. Delete it, or preprocess again.") from None

    def _is_stale(self, prefix: Path) -> bool:
        try:
            pair = PairReader(prefix)
        except UserError:
            return False  # whoever opens the pair names its fault
        return any(self.counts[n] != getattr(pair, n) for n in ("documents", "sequences", "tokens"))

    def beside(self, prefix: Path) -> dict[Path, str]:
        """For `PairWriter.commit`."""
        record = {"format_version": FORMAT_VERSION} | asdict(self)
        return {self.file(prefix): json.dumps(record, indent=1)}

    def require(self, tokenizer: Tokenizer, name: str, setting: str) -> None:
        if difference := self.tokenizer.difference(TokenizerMark.of(tokenizer)):
            raise UserError(
                f"{name} was made with {difference}. Set {setting} to match, or preprocess again."
            )
