"""The fixtures of the tests that follow documents into the splits."""

import pytest

from megalm.training.data import datasets, duplicates
from tests.helpers import (
    write_config,
)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_config(tmp_path, "gpt")


@pytest.fixture
def numbers_by_split(monkeypatch):
    """Return a dict that gets the `document` numbers in each split of the latest job."""
    recorded = {}

    def numbers(split):
        starts = split.corpus.document_starts[split.documents.members()]
        firsts = [split.corpus.read(start, start + 2) - 5 for start in starts]
        return [int(150 * high + low) for high, low in firsts]

    def recording(*arguments):
        splits, record = duplicates.separate_duplicates(*arguments)
        for split_name in ("train", "validation", "test"):
            recorded[split_name] = [
                number for split in getattr(splits, split_name) for number in numbers(split)
            ]
        return splits, record

    monkeypatch.setattr(datasets, "separate_duplicates", recording)
    return recorded
