"""Each of a GPT's documents has one end token, also under an instruct model's tokenizer."""

import json
from collections import Counter

import numpy as np
import pytest
import tokenizers

import megalm
from megalm.cli import main
from megalm.config import Layout
from megalm.data.tokenizers.eos import end_token_candidates
from megalm.data.tokenizers.load import load_tokenizer
from megalm.training.prepare import prepare
from tests.helpers import series, train, write_config, write_documents

TEXT_END, TURN_END, TOOL = "<|endoftext|>", "<|im_end|>", "<|tool|>"
WORDS = [f"w{n}" for n in range(20)]
PIECES = ["<unk>", TEXT_END, TURN_END, TOOL, *WORDS]
DOCUMENTS = np.random.default_rng(0).integers(4, len(PIECES), (40, 7)).tolist()


def write_tokenizer(folder, pieces=PIECES, **settings):
    ids = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([piece for piece in pieces if piece.startswith("<")])
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": TURN_END} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = write_tokenizer(tmp_path / "instruct")
    shape = "model.layers=1", "data={seq_length: 8, split: '1,0,0'}", "train.steps=2"
    return write_config(tmp_path, "gpt"), f"tokenizer.name={tokenizer}", *shape


def indexed(end, name="indexed"):
    ending = [PIECES.index(end)] if end else []
    return write_documents(name, [[ids + ending] for ids in DOCUMENTS])


def raw(ending=""):
    texts = (" ".join(PIECES[token] for token in ids) + ending for ids in DOCUMENTS)
    with open("raw.jsonl", "w") as file:  # noqa: PTH123
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return "raw.jsonl"


def special_tokens_of_an_epoch(file, *overrides):
    config = megalm.load_config(file, overrides)
    (source,) = prepare(config, Layout.from_config(config, 1)).datasets.train.components
    samples = (source.samples.sample(item, 0, 0) for item in range(len(source.samples)))
    return Counter(PIECES[token] for sample in samples for token in sample.ids if token < 4)


@pytest.mark.parametrize(
    ("make", "ending", "expected"),
    [
        (indexed, TEXT_END, TEXT_END),
        (indexed, TURN_END, TURN_END),
        (indexed, None, TEXT_END),
        (raw, "", TEXT_END),
        (raw, TEXT_END, TEXT_END),
    ],
)
def test_a_document_has_one_end(settings, make, ending, expected):
    assert special_tokens_of_an_epoch(*settings, f"data.blend={make(ending)}") == {expected: 40}


@pytest.mark.parametrize("end", [TEXT_END, TURN_END])
def test_a_packed_stream_gets_no_further_end(settings, end):
    stream = [token for ids in DOCUMENTS for token in [*ids, PIECES.index(end)]]
    write_documents("packed", [[stream[at : at + 45]] for at in range(0, len(stream), 45)])
    assert special_tokens_of_an_epoch(*settings, "data.blend=packed") == {end: 40}


def test_the_setting_chooses_the_end(settings):
    overrides = f"data.blend={raw()}", f"data.end_token={TURN_END}"
    assert special_tokens_of_an_epoch(*settings, *overrides) == {TURN_END: 40}
    with pytest.raises(megalm.UserError, match=r"data\.end_token: 'w3' is no special token"):
        train(*settings, f"data.blend={raw()}", "data.end_token=w3")
    with pytest.raises(megalm.UserError, match=r"a bert model has no data\.end_token"):
        megalm.load_config(settings[0], ["model.family=bert", f"data.end_token={TEXT_END}"])


@pytest.mark.parametrize("ends", [[TOOL], [TEXT_END, TURN_END]])
def test_data_that_would_get_a_second_end_is_refused(settings, ends):
    names = [indexed(end, f"source{n}") for n, end in enumerate(ends)]
    with pytest.raises(megalm.UserError, match=r"would get <\|endoftext\|> as a second end"):
        train(*settings, f"data.blend=[{', '.join(names)}]")


def test_the_end_in_a_runs_config_is_no_choice_for_other_data_or_tokenizers(settings, tmp_path):
    run = train(*settings, f"data.blend={raw()}", "train.stop_after=1")
    resolved, turns = run / "config.yaml", indexed(TURN_END)
    for overrides in (
        [f"data.blend=[raw.jsonl, {turns}]"],
        ["run.dir=new", f"data.blend={turns}"],
        ["run.dir=new", f"anneal.checkpoint={run}", f"anneal.blend={turns}"],
    ):
        with pytest.raises(megalm.UserError, match="as a second end"):
            train(resolved, *overrides)
    pieces = ["</s>" if piece == TEXT_END else piece for piece in PIECES]
    other = write_tokenizer(tmp_path / "other", pieces)
    new = train(resolved, "run.dir=new", f"tokenizer.name={other}")
    assert megalm.load_config(new / "config.yaml").data.end_token == "</s>"


def test_an_unknown_token_that_the_text_writes_out_is_no_loss(settings):
    counts = special_tokens_of_an_epoch(*settings, f"data.blend={raw(' <unk>')}")
    assert counts["<unk>"] == 40
    with pytest.raises(megalm.UserError, match=r"10\.0% of the tokens .* are unknown"):
        train(*settings, f"data.blend={raw(' <unk> strange')}")


@pytest.mark.extra
def test_a_run_keeps_its_end_and_its_export_stops_at_both(settings, tmp_path, capsys):
    settings = *settings, f"data.blend={indexed(TEXT_END)}"
    train(*settings, "train.stop_after=1")
    other = indexed(TURN_END, "other")
    with pytest.raises(megalm.UserError, match="other end with"):
        train(*settings, "data.blend=[indexed, other]")
    run = train(*settings)
    assert len(series(run, "loss")) == 2

    with pytest.raises(SystemExit):
        main(["eval", str(run), "--data", other])
    assert "second end token" in capsys.readouterr().err
    main(["export", str(run), "--to", "hub"])
    stops = json.loads((tmp_path / "hub/generation_config.json").read_text())["eos_token_id"]
    assert sorted(stops) == [PIECES.index(TEXT_END), PIECES.index(TURN_END)]
    assert json.loads((tmp_path / "hub/tokenizer_config.json").read_text())["eos_token"] == TURN_END
    for model, data in [(run, "indexed"), ("hub", "indexed"), ("hub", raw())]:
        capsys.readouterr()
        main(["eval", str(model), "--data", data, "--keep-trained", "--json"])
        assert json.loads(capsys.readouterr().out)["targets"] == 40 * 8 - 1


@pytest.mark.parametrize(
    ("flags", "ending", "end"),
    [
        (["--append-eod"], "", TEXT_END),
        (["--append-eod"], TEXT_END, TEXT_END),
        (["--end-token", TURN_END], "", TURN_END),
    ],
)
def test_preprocessing_writes_one_end(settings, flags, ending, end):
    reading = ["--input", raw(ending), "--tokenizer-model", "instruct"]
    main(["preprocess", *reading, "--output-prefix", "out", *flags])
    stored = np.fromfile("out_text_document.bin", np.uint16).reshape(40, -1)
    assert stored.tolist() == [[*ids, PIECES.index(end)] for ids in DOCUMENTS]


def test_datasets_with_different_end_tokens_are_not_merged(settings, capsys):
    reading = ["--input", raw(), "--tokenizer-model", "instruct"]
    for name, end in (("a", TEXT_END), ("b", TURN_END)):
        main(["preprocess", *reading, "--output-prefix", name, "--end-token", end])
    with pytest.raises(SystemExit, match="2"):
        main(["data", "merge", "a_text_document", "b_text_document", "--to", "both"])
    assert "with different tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("eos", "template", "expected"),
    [("<stop>", None, "<stop>"), ("<stop>", "{{ x }}", "</s>"), ("</s>", "{{ x }}", "</s>")],
)
def test_only_an_end_of_turn_eos_is_replaced_as_the_end_token(tmp_path, eos, template, expected):
    pieces = ["<unk>", "</s>", "<stop>", *WORDS]
    folder = write_tokenizer(tmp_path / "tokenizer", pieces, eos_token=eos, chat_template=template)
    assert end_token_candidates(load_tokenizer(str(folder)))[0] == expected
