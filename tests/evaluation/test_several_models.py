"""`megalm eval` on several models and sources."""

import json

import pytest

from tests.evaluation.helpers import command_output, eval_figures
from tests.evaluation.two_languages import published_and_adapted, texts, write_texts
from tests.helpers import train


@pytest.mark.extra
def test_models_of_two_tokenizers_compare_by_bits_per_byte_on_the_same_documents(tmp_path):
    published, adapted = published_and_adapted(tmp_path)
    run = train(*adapted, "train.steps=1")
    english = write_texts(tmp_path, "english", 3)
    unseen = write_texts(tmp_path, "swedish", 3)
    # Only the second model was trained on the first half of this source.
    mixed = tmp_path / "mixed.jsonl"
    lines = [json.dumps({"text": text}) for text in texts("swedish", 1) + texts("swedish", 3)]
    mixed.write_text("\n".join(lines))

    flags = "--data", english, "--data", mixed
    both = eval_figures(published, run, *flags, "train.micro_batch_size=2")["models"]
    assert list(both) == [str(published), str(run)]
    for model, figures in both.items():
        alone = eval_figures(model, "--data", english, "--data", unseen)["sources"]
        for ours, expected in zip(figures["sources"].values(), alone.values(), strict=True):
            assert ours == pytest.approx(expected, rel=1e-5)

    table = command_output("eval", published, run, "train.micro_batch_size=2", *flags)
    title, *rows = (line.split() for line in table.splitlines())
    assert title == ["Held", "out", "Score", *both]
    bits = [f"{figures['sources'][english]['bits_per_byte']:.4f}" for figures in both.values()]
    assert rows[0] == [english, "bits", "per", "byte", *bits]
    assert [row[0] for row in rows] == [english, str(mixed), "All"]
