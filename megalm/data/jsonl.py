"""Reading documents from a file with one JSON object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path

from megalm.errors import UserError

Document = str | list[str]  # whole, or already cut into sentences


def read_jsonl(file: Path, key: str) -> Iterator[Document]:
    """Blank lines are passed over. Any other line that is not a document stops the reading."""
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                try:
                    if text := line.decode("utf-8-sig").strip():
                        yield _document(text, key)
                except UnicodeError:
                    problem = "it is not valid UTF-8. Save the file as uncompressed UTF-8"
                    raise UserError(f"{file}, line {number}: {problem}.") from None
                except (ValueError, RecursionError) as error:
                    raise UserError(f"{file}, line {number}: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None


def _document(line: str, key: str) -> Document:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected one JSON object on each line ({error.msg}, column {error.colno})"
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f'expected a JSON object such as {{"{key}": "..."}}')
    value = record[key if key in record else other_spelling(key, list(record))]
    for text in value if isinstance(value, list) else [value]:
        if not isinstance(text, str):
            raise ValueError(f'"{key}" must be text or a list of texts; got {json.dumps(text):.40}')
        text.encode()  # JSON can spell a lone surrogate, which no tokenizer takes
    return value


def other_spelling(key: str, names: list[str]) -> str:
    matches = [name for name in names if name.strip().lower() == key.strip().lower()]
    if len(matches) != 1:
        raise ValueError(
            f'no key "{key}" among {json.dumps(names, ensure_ascii=False)}. Name the right one '
            "with data.text_key, or with --json-keys when preprocessing"
        )
    return matches[0]
