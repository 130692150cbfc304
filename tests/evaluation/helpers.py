"""Running `megalm eval` and other commands in this process, and a small trained BERT."""

import contextlib
import io
import json

import numpy as np

from megalm.cli import main
from tests.helpers import train, uneven_documents, write_config, write_documents


def command_output(*words):
    """Run a command, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, words)))
    return output.getvalue()


def eval_figures(run, *flags):
    """Return what `megalm eval --json` prints, or None on a rank that prints nothing."""
    return json.loads(command_output("eval", run, "--json", *flags) or "null")


def call_in_turn(calls):
    """Call each (function, *arguments), so that one launch of the ranks serves several."""
    return [function(*arguments) for function, *arguments in calls]


def write_guessable_sources(directory):
    """Replace the sources of `write_config` with ones in which most tokens are the same one.

    A model soon guesses that token. Its id is among those of the second of two tensor ranks.
    """
    for number in (0, 1):
        documents = [
            [[150 if token % 3 else token for token in sentence] for sentence in document]
            for document in uneven_documents(number)
        ]
        write_documents(directory / f"source{number}", documents)


def train_small_bert(directory):
    """Return a run with many masked validation tokens, of which it guesses some."""
    settings = "model={layers: 1, masking: {rate: 0.5}}", "data.split=50,50,0", "train.steps=12"
    file = write_config(directory, "bert")
    write_guessable_sources(directory)
    return train(file, *settings)


def write_tasks(directory, url=None):
    """Write a local lm-eval task of each log-likelihood type, and return the overrides for them."""
    words = ["the", "boat", "sails", "down", "a", "river", "by", "night", "älv"]
    rng = np.random.default_rng(0)
    file = directory / "questions.jsonl"
    with file.open("w") as lines:
        for length in range(1, 24, 2):
            choices = [" ".join(rng.choice(words, count)) for count in (1, 2, 3)]
            question = " ".join(rng.choice(words, length))
            record = {"question": question, "choices": choices, "answer": length % 3}
            print(json.dumps(record | {"word": choices[0]}), file=lines)
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "num_fewshot": 1,
            "fewshot_split": "test",
        },
        "last_word": {"output_type": "loglikelihood", "doc_to_target": " {{word}}"},
        "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question * 3}}"},
    }
    folder = directory / "tasks"
    folder.mkdir(exist_ok=True)
    for name, task in tasks.items():
        task |= {"task": name, "dataset_path": "json", "test_split": "test"}
        task["dataset_kwargs"] = {"data_files": {"test": url or str(file)}}
        task["doc_to_text"] = "" if name == "whole" else "{{question}}"
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return f"eval.tasks=[{', '.join(tasks)}]", f"eval.task_path={folder}"
