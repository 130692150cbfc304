"""The cache of words gives exactly the ids of `tokenizers`, and is used only where it can."""

import io
import random
from functools import cache

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from megalm.data import demo
from megalm.data.tokenizers import word_cache
from megalm.data.tokenizers.base import pack_ids
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.load import load_tokenizer
from tests.helpers import exhaustive, needs_shared

SPACES = [*" \n\t\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u2003\u2028\u202f\u3000▁", "  ", "\r\n"]
CONTROLS = "\x00\x01\x7f\xad\u200b\u200c\u200d\u200e\ufeff\ufffd\ue000\U0010ffff"
# The last ones join the grapheme after them, and U+0338 makes a new sign of `=` or `<`.
MARKS = "\u0301\u0302\u0308\u0340\u0344\u0338\u093e\u0e33\u3099\uff9e\ufe0f🏽\u0600\u0d4e"
LETTERS = "aeAΣςİßåÅﬁ½\xb4¨\u037a\u037eｶ日本語\uf900한\u1100\u1161😀🇸🇪\u088f\U00010940ﷺ"
PUNCTUATION = [*".,;'\"-_=<>[]#`“…。", "``", "##"]
ADDED = ["[MASK]", "[mask]", "<mask>", "<s>", "</s>", "[UNK]", "<unk>", "new.york", "NEW", "ae"]
WORDS = ["the", "The", "value", "1987", "000", "x" * 99, "ab" * 60, "new york"]
PARTS = [*SPACES, *CONTROLS, *MARKS, *LETTERS, *PUNCTUATION, *ADDED, *WORDS, *" " * 30]


def odd_texts(seed, count):
    rng = random.Random(seed)
    random_characters = [chr(rng.randrange(0x80, 0xD800)) for _ in range(20)]
    parts = [*PARTS, *random_characters]
    return ["".join(rng.choices(parts, k=rng.randrange(24))) for _ in range(count)]


def library_ids(tokenizer, texts):
    return list(map(pack_ids, tokenizer.encode(texts)))


@cache
def sentencepiece_rules():
    """Return the character map of SentencePiece's default normalization, as XLM-R has it."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b"]), model_writer=model, model_type="char", minloglevel=2
    )
    return ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap


def build(normalizer_steps, pre_tokenizer_steps, added_tokens=()):
    """Return a tokenizer with an id for each byte, so that any change of the text shows."""
    pieces = ["<unk>", "▁", "▁the", "ab", "00", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [f"▁{character}" for character in "aeA.=日"]
    scores = [(piece, -1 - token / 7) for token, piece in enumerate(pieces)]
    backend = tokenizers.Tokenizer(models.Unigram(scores, 0, True))
    if normalizer_steps:
        backend.normalizer = normalizers.Sequence(normalizer_steps)
    if pre_tokenizer_steps:
        backend.pre_tokenizer = pre_tokenizers.Sequence(pre_tokenizer_steps)
    backend.add_special_tokens(["<s>", AddedToken("<mask>", lstrip=True, rstrip=True)])
    backend.add_tokens(list(added_tokens))
    return FastTokenizer("built", backend, {})


def bert(added_tokens=(), **normalization):
    backend = tokenizers.Tokenizer.from_str(load_tokenizer("demo:wordpiece").serialize().decode())
    backend.normalizer = normalizers.BertNormalizer(**normalization)
    backend.add_tokens(list(added_tokens))
    return FastTokenizer("bert", backend, {})


def precompiled():
    return normalizers.Precompiled(sentencepiece_rules())


SPLIT = pre_tokenizers.WhitespaceSplit()
XLM_R = [SPLIT, pre_tokenizers.Metaspace()]
WHOLE_WORDS = [AddedToken("ae", single_word=True), AddedToken("new.york", normalized=True)]
CACHED = {
    "cased BERT": lambda: bert(lowercase=False),
    "uncased BERT with added words": lambda: bert(WHOLE_WORDS, lowercase=True),
    "BERT that keeps control characters": lambda: bert(clean_text=False),
    "XLM-R": lambda: build([precompiled()], XLM_R, WHOLE_WORDS),
    "a space for the first word": lambda: build(
        [precompiled()], [SPLIT, pre_tokenizers.Metaspace(prepend_scheme="first")]
    ),
    "stripping": lambda: build(
        [precompiled(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")], XLM_R
    ),
    "decomposing": lambda: build(
        [normalizers.Replace("``", '"'), normalizers.NFKD(), normalizers.StripAccents()], XLM_R
    ),
    "composing before punctuation": lambda: build(
        [normalizers.NFKC(), normalizers.Lowercase(), normalizers.Nmt()],
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits(), pre_tokenizers.Metaspace()],
    ),
}
# Under each of these, the cache would give other ids.
PLAIN = {
    "a replacement across a space": lambda: build([normalizers.Replace("e ", "e")], XLM_R),
    "a regular expression": lambda: build([normalizers.Replace(Regex(r"e\s"), "e")], XLM_R),
    "a replaced newline": lambda: build([normalizers.Replace("\n", "N")], XLM_R),
    "a prefix for each text": lambda: build([normalizers.Prepend("P")], [SPLIT]),
    "spaces that are kept": lambda: build([], [pre_tokenizers.Metaspace()]),
    "no pre-tokenizer": lambda: build([], []),
    "an added token with a space": lambda: bert(["new york"]),
}


@pytest.mark.parametrize("name", CACHED)
def test_odd_unicode_gets_the_librarys_ids(name, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CACHE_BYTES", 100_000)
    tokenizer = CACHED[name]()
    for seed, group_characters in enumerate([5000, 40]):
        monkeypatch.setattr(word_cache, "_GROUP_CHARACTERS", group_characters)
        texts = odd_texts(seed, 800)
        assert tokenizer.encode_packed(texts) == library_ids(tokenizer, texts)
    assert tokenizer._word_cache.encode_packed(texts).count(None) < len(texts) / 10


@pytest.mark.parametrize("name", PLAIN)
def test_a_tokenizer_that_looks_across_spaces_takes_the_plain_path(name):
    tokenizer = PLAIN[name]()
    texts = odd_texts(0, 300)
    expected = library_ids(tokenizer, texts)
    assert tokenizer.encode_packed(texts) == expected
    assert word_cache.WordCache(tokenizer._backend).encode_packed(texts) != expected


def test_a_word_that_joins_a_space_in_one_grapheme_is_left_to_the_library():
    tokenizer = CACHED["XLM-R"]()
    texts = ["a b", "a\n\u0340\u0302", "a \u0340\u0302", "", "b"]
    assert tokenizer.encode_packed(texts) == library_ids(tokenizer, texts)
    refused = [ids is None for ids in tokenizer._word_cache.encode_packed(texts)]
    assert refused == [False, True, True, False, False]


@pytest.mark.parametrize("texts", [[], [""], [" ", "\n", "\x00"], ["", "a", ""]])
def test_texts_without_tokens(texts):
    tokenizer = bert()
    assert tokenizer.encode_packed(texts) == library_ids(tokenizer, texts)


def test_the_cache_follows_a_change_in_how_special_tokens_are_read():
    tokenizer = bert()
    before = tokenizer.encode_packed(["a [MASK]"])
    tokenizer.update_settings({"split_special_tokens": True})
    assert tokenizer.encode_packed(["a [MASK]"]) == library_ids(tokenizer, ["a [MASK]"]) != before


def test_the_cache_stays_within_its_size(monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CACHE_BYTES", 50_000)
    monkeypatch.setattr(word_cache, "_GROUP_CHARACTERS", 500)
    tokenizer = bert()
    tokenizer.encode_packed([" ".join(map(str, range(20_000)))])
    assert 0 < len(tokenizer._word_cache._ids_by_word) < 600


@pytest.mark.extra
@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-cased",
        "FacebookAI/xlm-roberta-base",
        exhaustive("openai-community/gpt2"),
        exhaustive("google-bert/bert-base-uncased"),
        exhaustive("google-t5/t5-small"),
    ],
)
def test_published_tokenizers_get_the_librarys_ids(name):
    tokenizer = load_tokenizer(name)
    for seed in range(5):
        texts = odd_texts(seed, 2000)
        assert tokenizer.encode_packed(texts) == library_ids(tokenizer, texts)
    prose = demo.documents()
    quick_encoder = tokenizer._word_cache or tokenizer._quick_bpe
    assert quick_encoder.encode_packed(prose) == library_ids(tokenizer, prose)
