"""`PREFIX.megalm.json`: what made an indexed dataset. Megatron-LM's datasets have none."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from megalm.data.tokenizer import Tokenizer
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


@dataclass(frozen=True)
class Sidecar:
    tokenizer: TokenizerMark
    options: dict[str, Any]
    counts: dict[str, Any]
    shard: dict[str, Any] | None = None  # its index, their count, and digests of their job
    origin: str | None = None  # a digest of where a command's inputs lay

    @staticmethod
    def file(prefix: Path) -> Path:
        return Path(f"{prefix}.megalm.json")

    @classmethod
    def read(cls, prefix: Path) -> Self | None:
        if not (file := cls.file(prefix)).exists():
            return None
        try:
            record = json.loads(file.read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise UserError(f"{prefix} was written by a newer megalm. Upgrade to read it.")
            mark = TokenizerMark(**record["tokenizer"])
            fields = record["options"], record["counts"], record["shard"], record.get("origin")
            return cls(mark, *fields)
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{file} is unreadable. Delete it, or preprocess again.") from None

    def beside(self, prefix: Path) -> dict[Path, str]:
        """For `PairWriter.commit`."""
        record = {"format_version": FORMAT_VERSION} | asdict(self)
        return {self.file(prefix): json.dumps(record, indent=1)}

    def require(self, tokenizer: Tokenizer, name: str, setting: str) -> None:
        if difference := self.tokenizer.difference(TokenizerMark.of(tokenizer)):
            raise UserError(
                f"{name} was made with {difference}. Set {setting} to match, or preprocess again."
            )
