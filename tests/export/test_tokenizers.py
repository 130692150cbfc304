"""`AutoTokenizer` gives our ids, framed as in training, for every kind of tokenizer."""

import pytest
import sentencepiece
import transformers as hf

from megalm.data import demo
from megalm.data.tokenizers import smiles
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.load import load_tokenizer, open_tokenizer
from megalm.data.tokenizers.train import TokenizerOptions, train_tokenizer
from megalm.family.spec import get_spec
from megalm.models.bert.config import BertConfig
from megalm.models.gpt.config import GptConfig

BERT, GPT = BertConfig(max_positions=9999), GptConfig(max_positions=9999)
TEXTS = [
    *demo.documents()[::3],
    " two  spaces\tand\na line ",
    "Åsa ﬁ ½ 日本 😀",
    "CC(=O)Cl.[Na+]",
    "a",
]
SPELT_MARKS = ["a <s> b</s>", "x <unk> y", "the <0x41> byte", "so [MASK] it", "a<word>b <word>"]
SENTENCEPIECE = {
    "unigram": {},
    "unigram with bytes": {"byte_fallback": True},
    "bpe": {"model_type": "bpe"},
    "llama": {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    },
}


def theirs_of(ours, config, folder):
    folder.mkdir()
    get_spec(config).framing(ours).save(folder)
    theirs = hf.AutoTokenizer.from_pretrained(folder)
    assert len(theirs) == len(ours)
    assert open_tokenizer(folder, "again").fingerprint == ours.fingerprint
    return theirs


def check(ours, folder):
    start = [] if ours.document_bos is None else [ours.document_bos]
    plain = theirs_of(ours, GPT, folder / "gpt")
    assert plain(TEXTS).input_ids == [[*start, *ids] for ids in ours.encode(TEXTS)]
    if "mask" not in ours.special:
        return plain
    theirs, (cls, sep) = (
        theirs_of(ours, BERT, folder / "bert"),
        map(ours.special.get, ("cls", "sep")),
    )
    assert theirs(TEXTS).input_ids == [[cls, *ids, sep] for ids in ours.encode(TEXTS)]
    a, b = ours.encode(["CC", "O"])
    batch = theirs(["CC", "CCCC O C"], ["O", "C O"], padding=True)
    pair = [cls, *a, sep, *b, sep]
    assert batch.input_ids[0][: len(pair)] == pair
    assert batch.token_type_ids[0][: len(pair)] == [0] * (len(a) + 2) + [1] * (len(b) + 1)
    masked = theirs(f"CC {theirs.mask_token}").input_ids
    assert masked == [cls, *a, ours.special["mask"], sep]
    return plain


@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_an_exported_sentencepiece_model_gives_our_ids(tmp_path, kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(demo.documents()),
        model_prefix=str(tmp_path / "own"),
        vocab_size=700,
        control_symbols=["[MASK]"],
        user_defined_symbols=["<word>"],
        minloglevel=2,
        **SENTENCEPIECE[kind],
    )
    ours = load_tokenizer(str(tmp_path / "own.model"))
    theirs = check(ours, tmp_path)
    assert theirs.decode(ours.encode(["The value."])[0]) == "The value."
    assert theirs(SPELT_MARKS).input_ids == ours.encode(SPELT_MARKS)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_an_exported_learnt_tokenizer_gives_our_ids(tmp_path, kind):
    train_tokenizer(TokenizerOptions(kind, 500), demo.documents()[:60], tmp_path / "own")
    check(load_tokenizer(str(tmp_path / "own")), tmp_path)


def test_the_exported_smiles_tokenizer_gives_our_ids(tmp_path):
    backend = smiles.build_backend([*smiles.SPECIAL, *"CO()=.", "Cl", "[Na+]"])
    check(FastTokenizer("smiles", backend, {}), tmp_path)


def test_the_exported_byte_tokenizer_gives_our_ids(tmp_path):
    theirs, text = check(load_tokenizer("bytes"), tmp_path), "<eos> å"
    assert theirs(text).input_ids == [1, *(byte + 4 for byte in text.encode())]
    assert theirs.decode([1, 101, 4 + 0xFF, 102, 2], skip_special_tokens=True) == "a\ufffdb"
