"""`megalm tokenizer --extend` appends reachable pieces, and keeps all that the old one had."""

import json
import os
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import torch
import transformers as hf

from megalm.cli import main
from megalm.data import demo
from megalm.data.tokenizers.base import pack_ids
from megalm.data.tokenizers.convert import to_fast_backend
from megalm.data.tokenizers.load import load_tokenizer
from megalm.data.tokenizers.train import TokenizerOptions, train_tokenizer
from megalm.data.tokenizers.verify import tied_pieces
from tests.data.readers.sample_files import jsonl, save
from tests.export import older_reader
from tests.export.helpers import OLDER, export, needs_older, refusal
from tests.helpers import SHARED, exhaustive, needs_shared, saved_tensors, train, write_config
from tests.models.helpers import HF_SHAPE, randomized
from tests.pretrained.hf_folders import UNSET_SHAPE

ENGLISH = demo.documents()[:40]
SWEDISH = [
    "Båten låg över sjön, och fiskarna räknade sina nät år 1987.",
    "Kvinnorna och männen på ön väntade länge på färjan från staden.",
    "Räkningen för båtarna kom först när sjön låg öppen, 1987 eller 1988.",
] * 3
TEXTS = [*SWEDISH[:3], "Ön  väntar\npå 日本 😀", " the value <turn> of<tool>x"]
TEMPLATE = "{% for message in messages %}{{ message.content }}<turn>{% endfor %}"
# The folders have a tokenizer.json, a chat template, and <turn> after the ordinary vocabulary.
FOLDERS = ("bpe", "wordpiece", "unigram", "llama")
KINDS = (*FOLDERS, "bpe.model", "unigram.model")


def extend(old, directory, *flags, count=40, texts=SWEDISH, name="extended"):
    """Run the command, and return the new folder."""
    source = save(directory / "in.jsonl", jsonl(texts))
    files = f"--extend={old}", f"--input={source}", f"--to={directory / name}"
    main(["tokenizer", *files, f"--add={count}", *flags])
    return directory / name


def token_count(tokenizer, texts):
    return sum(map(len, tokenizer.encode(texts)))


def shared_texts(name):
    lines = (SHARED / "data" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line)["text"] for line in lines]


def train_sentencepiece(file, texts, model_type, size):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_prefix=file.with_suffix(""),
        model_type=model_type,
        vocab_size=size,
        byte_fallback=model_type == "bpe",
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )


@pytest.fixture(scope="module")
def olds(tmp_path_factory):
    """The folder with an English tokenizer of each of the `KINDS`."""
    directory = tmp_path_factory.mktemp("olds")
    for model_type in ("bpe", "unigram"):
        train_sentencepiece(directory / f"{model_type}.model", ENGLISH, model_type, 450)
    for kind in FOLDERS:
        folder = directory / kind
        if kind == "llama":
            old = load_tokenizer(str(directory / "bpe.model"))
            folder.mkdir()
            old.save_sentencepiece_files(folder)
        else:
            old = train_tokenizer(TokenizerOptions(kind, 500), ENGLISH, folder)
        backend = to_fast_backend(old)
        backend.add_special_tokens(["<turn>"])
        backend.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": "<turn>", "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return directory


@pytest.mark.parametrize("kind", KINDS)
def test_old_ids_stay_and_every_reader_gives_the_same_new_ones(olds, tmp_path, kind):
    old = load_tokenizer(str(olds / kind))
    folder = extend(olds / kind, tmp_path, "--special-tokens", "<tool>")
    new = load_tokenizer(str(folder))
    assert len(new) == len(old) + 41
    assert new.pieces[: len(old)] == old.pieces
    assert new.added_tokens() == old.added_tokens() | {len(new) - 1: "<tool>"}
    assert (new.special, new.bos) == (old.special, old.bos)
    assert new.template_ids() == old.template_ids()
    assert token_count(new, SWEDISH) < token_count(old, SWEDISH)
    assert new.decode(new.encode(SWEDISH)[1]) == SWEDISH[1]
    joined = [piece for piece in new.pieces[len(old) :] if len(piece.removeprefix("##")) > 1]
    assert not any(letter.isdigit() for letter in "".join(joined))

    expected = new.encode(TEXTS, add_special=True)
    theirs = hf.AutoTokenizer.from_pretrained(folder)
    assert theirs(TEXTS).input_ids == expected
    assert "<tool>" in theirs.all_special_tokens
    assert len(new) - 1 in expected[-1]
    assert theirs.chat_template == (TEMPLATE if kind in FOLDERS else None)
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert [encoding.ids for encoding in plain.encode_batch(TEXTS)] == expected
    assert new.encode_packed(TEXTS) == list(map(pack_ids, new.encode(TEXTS)))

    if kind not in ("bpe", "wordpiece"):
        kept = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        assert kept.id_to_piece(list(range(len(kept)))) == new.pieces
        assert kept.encode(TEXTS[:-1]) == expected[:-1]
        assert not tied_pieces(load_tokenizer(f"sentencepiece:{folder}/tokenizer.model"))

    again = extend(olds / kind, tmp_path, "--special-tokens", "<tool>", name="again")
    assert (again / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_every_new_piece_is_reached(olds, tmp_path, kind):
    old = load_tokenizer(str(olds / kind))
    new = load_tokenizer(str(extend(olds / kind, tmp_path)))
    model = to_fast_backend(new).model
    used = {token for ids in new.encode(SWEDISH) for token in ids}
    for token in range(len(old), len(new)):
        cut = [part.id for part in model.tokenize(new.pieces[token])]
        assert token in used or cut == [token], new.pieces[token]


@pytest.mark.parametrize("kind", ["bpe", "llama", "bpe.model"])
def test_a_bpe_only_joins_the_old_tokens(olds, tmp_path, kind):
    old = load_tokenizer(str(olds / kind))
    new = load_tokenizer(str(extend(olds / kind, tmp_path, count=300, texts=ENGLISH)))
    words = sorted({word for text in demo.documents()[40:80] for word in text.split()})
    words = [word for word in words if word.isascii() and "<" not in word]

    def ends(tokenizer, ids):
        lengths = tokenizer.byte_lengths()
        return set(torch.tensor([lengths[token] for token in ids]).cumsum(0).tolist())

    for word, old_ids, new_ids in zip(words, old.encode(words), new.encode(words), strict=True):
        assert len(new_ids) <= len(old_ids), word
    text = " ".join(words)
    assert ends(new, new.encode([text])[0]) < ends(old, old.encode([text])[0])


def test_a_sentencepiece_model_still_reads_a_written_special_token_as_text(olds, tmp_path):
    folder = extend(olds / "bpe.model", tmp_path)
    new = load_tokenizer(str(folder))
    (ids,) = new.encode(["a </s> b"])
    assert new.special["eos"] not in ids
    assert hf.AutoTokenizer.from_pretrained(folder)("a </s> b").input_ids == ids


def test_new_merges_rank_below_llamas_lowest_score(olds, tmp_path):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString((olds / "bpe.model").read_bytes())
    next(entry for entry in proto.pieces if entry.piece == "▁").score = -1e9
    (tmp_path / "llama.model").write_bytes(proto.SerializeToString())
    folder = extend(tmp_path / "llama.model", tmp_path)
    extended = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    scores = [-1e9, *(entry.score for entry in extended.pieces[len(proto.pieces) :])]
    assert scores == sorted(set(scores), reverse=True)


def test_special_tokens_are_added_without_text_and_to_a_runs_tokenizer(olds, tmp_path, capsys):
    old = load_tokenizer(str(olds / "bpe"))
    (tmp_path / "run/tokenizer").mkdir(parents=True)
    old.save(tmp_path / "run/tokenizer")
    flags = f"--extend={tmp_path}/run", f"--to={tmp_path}/new"
    main(["tokenizer", *flags, "--special-tokens", "<a>", "<turn>", "<b>", "<a>"])
    assert load_tokenizer(f"{tmp_path}/new").pieces == [*old.pieces, "<a>", "<b>"]
    assert "0 learnt and 2 new special tokens" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "smiles"])
def test_a_new_tokenizer_takes_special_tokens_within_its_size(tmp_path, kind):
    source = save(tmp_path / "in.jsonl", jsonl(ENGLISH))
    flags = f"--input={source}", f"--to={tmp_path}/new", f"--kind={kind}", "--vocab-size=500"
    main(["tokenizer", *flags, "--special-tokens", "<|a,b|>", "<mask>", "[TOOL]"])
    new = load_tokenizer(f"{tmp_path}/new")
    theirs = hf.AutoTokenizer.from_pretrained(tmp_path / "new")
    assert len(theirs) == len(new) <= 500
    for token in ("<|a,b|>", "<mask>", "[TOOL]"):
        assert token in theirs.all_special_tokens
        assert new.pieces.index(token) in new.encode([f"C{token}C"])[0]
    if kind == "unigram":
        assert load_tokenizer(f"sentencepiece:{tmp_path}/new/tokenizer.model").pieces == new.pieces
    elif kind != "bpe":
        assert (tmp_path / "new/vocab.txt").read_text().splitlines() == new.pieces


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--extend demo:bpe --input in.txt", "needs both --input"),
        ("--extend demo:bpe --add 5 --special-tokens <a>", "needs both --input"),
        ("--extend demo:bpe --input in.txt --add 5 --vocab-size 9", "--vocab-size is for --kind"),
        ("--extend demo:bpe --input in.txt --add 5 --lowercase", "keeps the old rules"),
        ("--extend demo:bpe --input in.txt --add 5 --kind bpe", "not allowed with"),
        ("--extend demo:bpe --special-tokens th", "'th' is an ordinary piece"),
        ("--extend demo:bpe --special-tokens x", "two or more visible characters"),
        ("--extend demo:bpe --input blank.jsonl --add 5", "holds no text"),
        ("--extend bytes --input in.txt --add 5", "cannot be extended"),
        ("--extend ids:50 --input in.txt --add 5", "cannot be extended"),
        ("--extend ./absent --input in.txt --add 5", "does not exist"),
        ("--kind bpe --input in.txt --add 5", "--add is for --extend"),
        ("--kind bpe", "needs --input"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "in.txt", SWEDISH[0])
    save(tmp_path / "blank.jsonl", jsonl([" "]))
    assert message in refusal(capsys, "tokenizer", *flags.split(), "--to=new")
    assert not (tmp_path / "new").exists()


@pytest.mark.extra
@pytest.mark.parametrize(
    ("kind", "spare_rows"), [("bpe", 0), ("llama", 9), ("wordpiece", 41), ("unigram", 99)]
)
def test_a_run_keeps_the_old_rows_and_exports_the_new_ids(olds, tmp_path, kind, spare_rows):
    old = load_tokenizer(str(olds / kind))
    shape = HF_SHAPE | {"vocab_size": len(old) + spare_rows, "max_position_embeddings": 32}
    model = randomized(hf.LlamaForCausalLM(hf.LlamaConfig(**shape, tie_word_embeddings=False)))
    model.save_pretrained(tmp_path / "model")
    old.save(tmp_path / "model")
    folder = extend(tmp_path / "model", tmp_path, "--special-tokens", "<tool>")
    source = save(tmp_path / "sv.jsonl", jsonl([f"{n} {SWEDISH[n % 3]}" for n in range(90)]))
    run = train(
        write_config(tmp_path, "gpt"),
        UNSET_SHAPE,
        f"train.init_from={tmp_path}/model",
        f"tokenizer.name={folder}",
        f"data.blend={source}",
        "train.steps=1",
        "optimizer.lr=0",
    )
    new = load_tokenizer(str(folder))
    old_model = to_fast_backend(old).model
    saved = saved_tensors(run)
    tables = {"embedding.word_embeddings": model.model.embed_tokens, "output_layer": model.lm_head}
    for key, layer in tables.items():
        rows = saved[f"weights.{key}.weight"]
        assert torch.equal(rows[: len(old)], layer.weight[: len(old)])
        checked_count = 0
        for token in range(len(old), len(new) - 1):
            parts = [part.id for part in old_model.tokenize(new.pieces[token])]
            if not (new.pieces[token].startswith("##") or old.special.get("unk") in parts):
                torch.testing.assert_close(rows[token], layer.weight[parts].mean(dim=0))
                checked_count += 1
        assert checked_count > 5

    exported = hf.AutoTokenizer.from_pretrained(export(run, tmp_path / "exported"))
    assert exported(TEXTS, add_special_tokens=False).input_ids == new.encode(TEXTS)
    assert exported.chat_template == TEMPLATE


@pytest.mark.extra
@needs_older
def test_transformers_4_gives_the_same_ids(olds, tmp_path):
    requests = {}
    for kind in KINDS:
        folder = extend(olds / kind, tmp_path, "--special-tokens", "<tool>", name=f"new-{kind}")
        requests[kind] = {"folder": str(folder), "texts": TEXTS}
    file = tmp_path / "requests.pt"
    torch.save(requests, file)
    environment = os.environ | {"PYTHONPATH": str(OLDER)}
    subprocess.run([sys.executable, "-P", older_reader.__file__, file], env=environment, check=True)
    for kind, answer in torch.load(file).items():
        expected = load_tokenizer(requests[kind]["folder"]).encode(TEXTS, add_special=True)
        assert [encoding["input_ids"] for encoding in answer["encodings"]] == expected


@pytest.mark.extra
@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        exhaustive("openai-community/gpt2"),
        "google-bert/bert-base-cased",
        "google-t5/t5-small",
        "bpe.model",
        "unigram.model",
    ],
)
def test_held_out_swedish_gets_a_quarter_fewer_tokens_and_english_no_more(tmp_path, name):
    if name.endswith(".model"):
        file = tmp_path / name
        train_sentencepiece(file, shared_texts("wikitext2-valid"), file.stem, 6000)
        name = str(file)
    old = load_tokenizer(name)
    folder = extend(name, tmp_path, count=4000, texts=shared_texts("swedish-talbanken"))
    new = load_tokenizer(str(folder))
    swedish = shared_texts("swedish-pud")
    english = shared_texts("wikitext2-test")
    assert token_count(new, swedish) <= 0.75 * token_count(old, swedish)
    assert token_count(new, english) <= token_count(old, english)
    assert new.added_tokens() == old.added_tokens()
    assert new.settings.get("chat_template") == old.settings.get("chat_template")
    theirs = hf.AutoTokenizer.from_pretrained(folder)
    assert theirs(swedish).input_ids == new.encode(swedish, add_special=True)
    assert new.encode_packed(swedish) == list(map(pack_ids, new.encode(swedish)))
