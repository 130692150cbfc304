"""Each new token is matched with the old tokens that mean the same, between all kinds."""

import itertools

import pytest
import sentencepiece
import tokenizers

from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.load import load_tokenizer
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megalm.data.tokenizers.train import TokenizerOptions, train_tokenizer
from megalm.data.tokenizers.vocabulary_match import match_vocabularies
from tests.helpers import write_vocabulary

TEXTS = [
    "the ferry left the harbour before dawn, and her crew counted nets",
    "båten låg över sjön, där the counting ended",
    "CCO ClCCBr NCCN",
]
KINDS = ("wordpiece", "bpe", "sentencepiece", "bytes")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    texts = TEXTS * 20
    found = {
        kind: train_tokenizer(TokenizerOptions(kind, size), texts, folder / kind)
        for kind, size in (("wordpiece", 90), ("bpe", 300))
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        minloglevel=2,
    )
    atoms = ["<bos>", "<eos>", "<pad>", "<mask>", "<unk>", "C", "O", "N", "Cl", "Br", "[nH]"]
    return found | {
        "sentencepiece": SentencePieceTokenizer("pieces", folder / "pieces.model", {}),
        "smiles": load_tokenizer(str(write_vocabulary(folder, atoms))),
        "bytes": ByteTokenizer(),
    }


def old_pieces(old, new, piece):
    """Return the pieces of `old` that stand for a piece of `new`."""
    return [
        old.pieces[at]
        for at in match_vocabularies(old, new, len(old)).old_ids[new.pieces.index(piece)]
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [*itertools.permutations(KINDS, 2), *((kind, "smiles") for kind in KINDS)],
)
def test_the_old_pieces_of_a_texts_tokens_spell_that_text(kinds, old, new):
    texts = ["ClCCBr"] if new == "smiles" else TEXTS
    # WordPiece has no token for a lone space, or for a part of a letter.
    dropped = " #" if old == "wordpiece" else ""
    old, new = kinds[old], kinds[new]
    sources = match_vocabularies(old, new, len(old)).old_ids
    plain = str.maketrans("", "", dropped)
    for text in (text for text in texts if text.isascii() or not dropped):
        spelt = old.decode([at for token in new.encode([text])[0] for at in sources[token]])
        assert spelt.strip().translate(plain) == text.translate(plain)


def test_a_word_and_a_word_ending_are_told_apart(kinds):
    words, bpe, spm = (kinds[kind] for kind in KINDS[:3])
    assert old_pieces(words, bpe, "Ġthe") == ["the"]
    assert old_pieces(spm, words, "the") == ["▁the"]
    assert old_pieces(words, spm, "e") == ["##e"]
    assert old_pieces(spm, bpe, "e") == ["e"]  # not the byte
    assert old_pieces(bpe, words, ",") == [","]
    assert old_pieces(kinds["smiles"], kinds["bytes"], "<0x43>") == ["C"]
    assert old_pieces(kinds["smiles"], words, "the") == []


def test_special_tokens_go_by_their_role(kinds):
    words = kinds["wordpiece"]
    atoms = kinds["smiles"]
    pairs = {"<bos>": "[CLS]", "<eos>": "[SEP]", "<mask>": "[MASK]", "<pad>": "[PAD]"}
    for ours, theirs in (pairs | {"<unk>": "[UNK]"}).items():
        assert old_pieces(words, atoms, ours) == [theirs]
        assert old_pieces(atoms, words, theirs) == [ours]
    assert old_pieces(kinds["sentencepiece"], kinds["bytes"], "<start>") == ["<s>"]
    assert old_pieces(kinds["sentencepiece"], words, "[MASK]") == []


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_added_tokens_leave_all_rows_in_place(kinds, kind):
    old = kinds[kind]
    backend = tokenizers.Tokenizer.from_str(kinds[kind].serialize().decode())
    backend.add_tokens(["ferrycrew"])
    new = FastTokenizer("larger", backend, {})
    expected = [*([at] for at in range(len(old))), *old.encode(["ferrycrew"])]
    found = match_vocabularies(old, new, len(old))
    assert (found.old_ids, found.shared_count) == (expected, len(old))
    # A model whose folder was given the larger tokenizer, and no rows for it.
    *same, made = match_vocabularies(new, new, len(old)).old_ids
    assert (same, old.decode(made).removeprefix("##")) == (expected[:-1], "ferrycrew")


def test_an_uncased_tokenizer_lower_cases_the_new_tokens(tmp_path):
    made = []
    for pieces in (["the", "##er", "er"], ["The", "##ER"]):
        made.append(
            load_tokenizer(str(write_vocabulary(tmp_path, ["[UNK]", "[CLS]", "[SEP]", *pieces])))
        )
    assert match_vocabularies(*made, rows=6).old_ids[3:] == [[3], [4]]
