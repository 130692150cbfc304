"""Generation settings, chat templates and SentencePiece models reach the export."""

import json
import logging
import random
from itertools import batched

import pytest
import sentencepiece
import tokenizers
import transformers as hf
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import megalm
from megalm.data.tokenizers.framing import Framing
from megalm.data.tokenizers.generation_config import inherit_generation_settings
from megalm.data.tokenizers.load import load_tokenizer, open_tokenizer
from megalm.data.tokenizers.train import TokenizerOptions, train_tokenizer
from tests.export.helpers import LLAMA, config_of, export
from tests.export.hf_models import save_random_model
from tests.export.tokenizer_helpers import SWEDISH, TEXTS, UNSET, llamas_tokenizer
from tests.helpers import train, write_config
from tests.models.blt.helpers import write_jsonl

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
LLAMAS = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    tokenizer = llamas_tokenizer(folder, chat_template=TEMPLATE)
    save_random_model(folder, "Llama", vocab_size=len(tokenizer), num_hidden_layers=1)
    end, turn, letter = tokenizer.convert_tokens_to_ids(["</s>", "<turn>", "q"])
    with_ids = {"eos_token_id": [end, turn], "bad_words_ids": [[letter, letter]]}
    hf.GenerationConfig(**SAMPLING, **with_ids).save_pretrained(folder)
    return folder


def trained(directory, *settings):
    """Return the export of a run that was resumed once."""
    text = write_jsonl(directory / "text.jsonl", TEXTS)
    file, settings = write_config(directory, "gpt"), [f"data.blend={text}", *settings]
    train(file, *settings, "train.steps=2", "train.stop_after=1")
    return export(train(file, *settings, "train.steps=2"), directory / "hub")


@pytest.mark.extra
@pytest.mark.parametrize("vocabulary", ["same", "new", "bytes"])
def test_the_initial_weights_generation_settings_and_template_reach_the_export(
    tmp_path, start, vocabulary
):
    name = {"same": "null", "new": tmp_path / "new", "bytes": "bytes"}[vocabulary]
    if vocabulary == "new":
        backend = tokenizers.Tokenizer.from_str(
            train_tokenizer(TokenizerOptions("bpe", 300), SWEDISH, name).serialize().decode()
        )
        backend.add_special_tokens(["<turn>"])
        backend.save(str(name / "tokenizer.json"))
    folder = trained(tmp_path, UNSET, f"train.init_from={start}", f"tokenizer.name={name}")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    generation = hf.AutoModelForCausalLM.from_pretrained(folder).generation_config
    assert {key: getattr(generation, key) for key in SAMPLING} == SAMPLING
    chat = [{"role": "user", "content": "Hej"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "user: Hej<turn>"
    if vocabulary == "bytes":
        assert (generation.eos_token_id, generation.bad_words_ids) == (2, None)
    else:
        ends = tokenizer.convert_ids_to_tokens(generation.eos_token_id)
        assert ends == [tokenizer.eos_token, "<turn>"]
        assert [*map(tokenizer.decode, generation.bad_words_ids)] == ["qq"]


def test_a_stop_token_that_the_new_tokenizer_lacks_is_named(start, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("megalm"), "handlers", [caplog.handler])
    initial = load_tokenizer(str(start))
    inherit_generation_settings(load_tokenizer(str(start)), initial)
    assert not caplog.text
    inherit_generation_settings(load_tokenizer("demo:bpe"), initial)
    assert "no longer stops at </s>, <turn>" in caplog.text


@pytest.mark.extra
def test_a_new_model_does_not_sample_as_its_tokenizers_model_did(tmp_path, start):
    folder = trained(tmp_path, "model.layers=1", f"tokenizer.name={start}")
    assert not hf.AutoModelForCausalLM.from_pretrained(folder).generation_config.do_sample


def sentencepiece_bpe(prefix, texts, size):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=prefix, vocab_size=size, minloglevel=2, **LLAMAS
    )
    return prefix.with_suffix(".model")


@pytest.mark.extra
@pytest.mark.parametrize("form", ["file", "folder"])
def test_an_export_holds_its_sentencepiece_model(tmp_path, form):
    given = tmp_path / "given"
    given.mkdir()
    model = sentencepiece_bpe(given / "tokenizer", TEXTS, 500)
    if form == "folder":  # as Llama 2's, with a token that was added later
        tokenizer = hf.LlamaTokenizer.from_pretrained(given)
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        tokenizer.save_pretrained(given)
    name = model if form == "file" else given
    folder = trained(tmp_path, f"model={json.dumps(LLAMA)}", f"tokenizer.name={name}")
    assert (folder / "tokenizer.model").read_bytes() == model.read_bytes()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert settings["add_bos_token"] is False  # which llama.cpp would otherwise add
    if form == "folder":
        assert settings["added_tokens_decoder"]["500"]["content"] == "<pad>"


def test_another_vocabularys_sentencepiece_model_is_not_passed_on(tmp_path):
    llamas_tokenizer(tmp_path)
    sentencepiece_bpe(tmp_path / "tokenizer", TEXTS, 500)
    assert not load_tokenizer(str(tmp_path)).sentencepiece_files


@pytest.mark.extra
def test_a_tokenizer_that_cannot_be_exported_is_found_before_the_first_step(tmp_path, capsys):
    lots, syllables = random.Random(0), ["an", "ar", "de", "en", "er", "ka", "la", "na", "st", "ta"]
    words = ["".join(lots.choices(syllables, k=lots.randint(1, 4))) for _ in range(3000)]
    merged, more = (
        ModelProto.FromString(sentencepiece_bpe(tmp_path / name, texts, 450).read_bytes())
        for name, texts in (("old", TEXTS), ("new", words))
    )
    known = {entry.piece for entry in merged.pieces}
    for entry in more.pieces:
        if entry.piece not in known:
            merged.pieces.add(piece=entry.piece, score=0)
    file = tmp_path / "merged.model"
    file.write_bytes(merged.SerializeToString())
    # The run's own text need not show the difference.
    text = write_jsonl(tmp_path / "text.jsonl", [f"{n} + {n}" for n in range(999)])
    settings = *config_of(tmp_path, {"family": "gpt"}), f"tokenizer.name={file}"
    with pytest.raises(megalm.UserError, match=r"merged\.model does.*share their scores"):
        train(*settings, f"data.blend={text}", "export.at_end=true")
    assert not any(tmp_path.glob("run/checkpoints/*"))
    train(*settings, f"data.blend={text}")
    assert "An export of this run will be refused" in "".join(capsys.readouterr())

    for token, entry in enumerate(merged.pieces):  # as the refusal advises
        entry.score = -token
    file.write_bytes(merged.SerializeToString())
    words = write_jsonl(tmp_path / "words.jsonl", map(" ".join, batched(words, 10)))
    run = train(*settings, f"data.blend={words}", f"run.dir={tmp_path}/ranked")
    export(run, tmp_path / "hub")


def test_a_unigrams_copies_break_ties_as_it_does(tmp_path):
    """`aaa` is `a` and `aa` in either order, and the last bit of their scores chooses."""
    lots, letters = random.Random(0), [chr(0x4E00 + n) for n in range(400)]
    pieces = [letter * size for letter in letters for size in (1, 2, 3)]
    scores = [
        ("<unk>", 0.0),
        *((piece, lots.randint(-15 << 20, -9 << 20) / 2**20) for piece in pieces),
    ]
    hf.T5Tokenizer(
        vocab=[*scores, ("▁", -2.0), ("</s>", 0.0), ("<pad>", 0.0)], extra_ids=0
    ).save_pretrained(tmp_path / "given")
    texts = [letter * size for letter in letters for size in (4, 5, 7, 8, 10, 11)]
    given = hf.AutoTokenizer.from_pretrained(tmp_path / "given")
    expected = given(texts, add_special_tokens=False).input_ids
    misread = tokenizers.Tokenizer.from_file(str(tmp_path / "given/tokenizer.json"))
    assert [e.ids for e in misread.encode_batch(texts, add_special_tokens=False)] != expected

    for name in ("copy", "export"):
        (tmp_path / name).mkdir()
    load_tokenizer(str(tmp_path / "given")).save(tmp_path / "copy")
    copy = open_tokenizer(tmp_path / "copy", "copy")
    assert copy.encode(texts) == expected
    Framing(copy, [], None).save(tmp_path / "export")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "export")(texts).input_ids == expected
