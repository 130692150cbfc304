"""Each kind of tokenizer loads from its files, and gives the ids of its library."""

import json

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

from megalm import UserError
from megalm.data import demo
from megalm.data.tokenizers import quick_bpe
from megalm.data.tokenizers.base import pack_ids
from megalm.data.tokenizers.load import load_tokenizer
from tests.data.tokenizers.fixtures import unigram  # noqa: F401
from tests.helpers import SPECIAL, needs_shared, write_vocabulary

TEXT = "The unhashable object raises TypeError."


@pytest.mark.parametrize("name", demo.TOKENIZERS)
def test_the_demos_tokenizers_are_the_same_each_time(name):
    assert len({load_tokenizer(name).serialize() for _ in range(3)}) == 1


@pytest.mark.parametrize("name", demo.TOKENIZERS)
def test_a_saved_tokenizer_loads_here_and_in_transformers(tmp_path, name):
    ours = load_tokenizer(name)
    ours.save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (again.special, again.fingerprint) == (ours.special, ours.fingerprint)
    assert ours.encode([TEXT], add_special=True) == [theirs(TEXT).input_ids]


def test_sentencepiece_gives_the_librarys_ids_and_can_be_saved(tmp_path, unigram):  # noqa: F811
    ours = load_tokenizer(unigram)
    assert ours.encode([TEXT]) == [sentencepiece.SentencePieceProcessor(unigram).encode(TEXT)]
    assert ours.special == {"unk": 0, "cls": 1, "sep": 2, "eos": 2, "mask": 3}
    ours.save(tmp_path)
    assert load_tokenizer(str(tmp_path)).encode([TEXT]) == ours.encode([TEXT])


@pytest.mark.parametrize("name", [*demo.TOKENIZERS, "unigram"])
def test_word_beginnings_are_found_in_every_kind_of_vocabulary(name, unigram):  # noqa: F811
    tokenizer = load_tokenizer(unigram if name == "unigram" else name)
    (ids,) = tokenizer.encode([" unhashable quizzical things"])
    continues = tokenizer.word_continuations()
    assert len(ids) > 5
    assert sum(not continues[token] for token in ids) == 3


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [(["Åka", "åka", "aka"], "Åka"), (["åka", "aka"], "åka"), (["aka"], "aka")],
)
def test_a_vocabulary_file_keeps_the_case_and_accents_that_it_has(tmp_path, pieces, expected):
    file = write_vocabulary(tmp_path, [*SPECIAL, *pieces])
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = load_tokenizer(str(file))
    assert [tokenizer.pieces[token] for token in tokenizer.encode(["Åka"])[0]] == [expected]


def test_a_folder_in_the_older_layout_follows_its_settings(tmp_path):
    write_vocabulary(tmp_path, [*SPECIAL, "Åka", "aka"])
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(str(tmp_path)).encode(["Åka"]) == [[6]]


def test_a_files_truncation_and_padding_are_not_applied(tmp_path):
    backend = tokenizers.Tokenizer.from_str(load_tokenizer("demo:bpe").serialize().decode())
    expected = backend.encode(TEXT).ids
    backend.enable_truncation(3)
    backend.enable_padding(length=64)
    backend.save(str(tmp_path / "limited.json"))
    assert load_tokenizer(str(tmp_path / "limited.json")).encode([TEXT]) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.json", None, "does not exist"),
        ("broken.json", "{", "Cannot read the tokenizer"),
        ("broken.model", "x", "Cannot read the tokenizer"),
        ("words.txt", "a\nb\n", r"lacks \[UNK\], \[CLS\], \[SEP\]"),
        ("notes.md", "", "is not a tokenizer"),
        ("", None, "holds no tokenizer.json"),
    ],
)
def test_a_bad_tokenizer_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(tmp_path / name))


@pytest.mark.extra
@pytest.mark.parametrize("name", [*demo.TOKENIZERS, pytest.param("gpt2", marks=needs_shared)])
def test_encode_packed_gives_the_ids_of_encode(name, monkeypatch):
    """The texts have letters that are new in Unicode 17, and some are encoded in chunks."""
    monkeypatch.setattr(quick_bpe, "_CHARACTERS_PER_ENCODER", 20_000)
    monkeypatch.setattr("megalm.data.tokenizers.fast._LONG_TEXT_CHARACTERS", 25)
    rng = np.random.default_rng(0)
    parts = [*" \n\t\r.1aé日😀\xa0\x85\x1c\u3000\u0301\u088f\U00010940", "  ", "'s", "'LL", "The"]
    parts += ["<|endoftext|>", "[SEP]", " of the", *map(chr, rng.integers(128, 0xD000, 8))]
    tokenizer = load_tokenizer(name)
    for _ in range(3):
        texts = ["".join(rng.choice(parts, rng.integers(30))) for _ in range(700)]
        texts += demo.documents()[:20]
        assert tokenizer.encode_packed(texts) == list(map(pack_ids, tokenizer.encode(texts)))
    if name != "demo:wordpiece":
        assert None not in tokenizer._quick_bpe.encode_packed(demo.documents())


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("demo:wordpiece", {"tokenizer_class": "BertTokenizer", "do_lower_case": False}),
        ("demo:bpe", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("demo:bpe", {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<end>"}),
        ("unigram", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}),
    ],
)
def test_a_folders_settings_count_as_they_do_in_transformers(tmp_path, unigram, source, settings):  # noqa: F811
    plain = load_tokenizer(unigram if source == "unigram" else source)
    plain.save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = load_tokenizer(str(tmp_path))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = [f"{TEXT} <end>"]
    assert ours.encode(texts, add_special=True) == theirs(texts).input_ids
    assert ours.encode(texts, add_special=True) != plain.encode(texts, add_special=True)


@pytest.mark.parametrize("file", ["vocab.json", "tokenizer.json"])
def test_molformers_folder_needs_none_of_its_code(tmp_path, file):
    ids = {piece: n for n, piece in enumerate(["<bos>", "<eos>", "<mask>", "C", "Cl", "<unk>"])}
    (tmp_path / file).write_text(json.dumps(ids if "vocab" in file else {"model": {"vocab": ids}}))
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_molformer.MolformerTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(str(tmp_path)).encode(["ClCN"], add_special=True) == [[0, 4, 3, 5, 1]]


def test_a_vocabulary_folder_without_a_class_keeps_accents_and_added_tokens(tmp_path):
    write_vocabulary(tmp_path, [*SPECIAL, "schon", "schön"])
    settings = {"do_lower_case": True, "strip_accents": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "added_tokens.json").write_text('{"neu": 7}')
    assert load_tokenizer(str(tmp_path)).encode(["Schön schon neu"]) == [[6, 5, 7]]


def test_a_folder_whose_class_rebuilds_the_tokenizer_has_that_classs_ids(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")])
    backend = tokenizers.Tokenizer(model)
    rules = tokenizers.normalizers
    backend.normalizer = rules.Sequence([rules.Prepend("▁"), rules.Replace(" ", "▁")])
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    texts = [" a", "a</s>a"]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)).encode(texts, add_special=True) == theirs(texts).input_ids
    assert theirs(texts).input_ids != [encoding.ids for encoding in backend.encode_batch(texts)]


def test_bpe_dropout_is_turned_off(tmp_path):
    backend = tokenizers.Tokenizer.from_str(load_tokenizer("demo:bpe").serialize().decode())
    expected = backend.encode(TEXT).ids
    backend.model.dropout = 0.9
    backend.save(str(tmp_path / "dropping.json"))
    assert load_tokenizer(str(tmp_path / "dropping.json")).encode([TEXT]) == [expected]
