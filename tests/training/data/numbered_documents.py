"""Sources of numbered documents, which show where each document of a run has gone."""

import json

from megalm import load_config
from megalm.cli import main
from megalm.training.prepare import prepare_data
from tests.helpers import (
    write_documents,
)


def document(number):
    """Return the ids of two sentences that no other number gives."""
    return [[5 + number // 150, 5 + number % 150, 9, 10], [11, 12, 13]]


def source(name, numbers):
    """Write an indexed dataset of the documents with these numbers, and return its name."""
    write_documents(name, [document(number) for number in numbers])
    return name


def prepare(file, *settings):
    prepare_data(load_config(file, ["data.split=80,10,10", *settings]))


def evaluate(capsys, *arguments):
    capsys.readouterr()
    main(["eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)["loss"]
