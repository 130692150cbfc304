"""Any of our tokenizers as one of `tokenizers`, which frames a text as training did."""

import json
import re
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from megalm.config import BertConfig, ModelConfig, StackConfig
from megalm.data.tokenizers.base import (
    ByteTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    sentencepiece_proto,
)
from megalm.errors import UserError
from megalm.models.gpt.framing import start_ids

_SPACE = "▁"
_NO_LETTER = "\U0010fffd"  # for private use, and so in no vocabulary


def portable(tokenizer: Tokenizer, config: ModelConfig) -> tokenizers.Tokenizer:
    """With the same ids, and no new ones."""
    if isinstance(tokenizer, ByteTokenizer):
        backend = _of_bytes(tokenizer)
    elif isinstance(tokenizer, SentencePieceTokenizer):
        backend = _of_sentencepiece(tokenizer)
    else:
        backend = tokenizers.Tokenizer.from_str(tokenizer.serialize().decode())
    if isinstance(config, BertConfig):
        _frame_for_bert(backend, tokenizer, config)
    elif tokenizer.template() != (start := start_ids(tokenizer, config), []):
        mark = {"id": "start", "ids": start, "tokens": [tokenizer.pieces[at] for at in start]}
        backend.post_processor = (
            processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [mark])
            if start
            else processors.Sequence([])
        )
    return backend


def special_ids(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, int | None]:
    """By the roles of `transformers`."""
    ids: dict[str, int | None] = {"bos": None, "eos": None, "pad": None} | tokenizer.special
    if "bos_token" in tokenizer.settings:
        ids["bos"] = tokenizer.bos
    elif start := start_ids(tokenizer, config):
        ids["bos"] = start[0]
    if isinstance(config, BertConfig) and ids["pad"] is None:  # its batches must be padded
        ids["pad"] = ids["sep"]
    if not isinstance(config, BertConfig) and ids["bos"] is None:
        ids["bos"] = ids["eos"]  # what precedes a document, and so starts one without a prompt
    return ids


def save_portable(tokenizer: Tokenizer, config: ModelConfig, folder: Path) -> None:
    backend, ids = portable(tokenizer, config), special_ids(tokenizer, config)
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    spellings = {role: tokenizer.pieces[at] for role, at in ids.items() if at is not None}
    has_types = isinstance(config, BertConfig) and config.token_types != 1
    settings: dict[str, object] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # `transformers` would add any other piece as a token, and so cut texts differently.
        **{f"{role}_token": piece for role, piece in spellings.items() if piece in known},
        "model_input_names": ["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    settings |= {key: value for key, value in tokenizer.settings.items() if key != "bos_token"}
    if isinstance(config, StackConfig):
        settings["model_max_length"] = config.max_positions
    settings.pop("split_special_tokens", None)
    if not (
        tokenizer.reads_marks or isinstance(config, BertConfig)
    ):  # whose prompts spell the mask
        settings["split_special_tokens"] = True  # "<eos>" in a text is five characters
    if isinstance(tokenizer, ByteTokenizer):
        tokenizer.save(folder)
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))


def _frame_for_bert(
    backend: tokenizers.Tokenizer, tokenizer: Tokenizer, config: BertConfig
) -> None:
    cls, sep, mask = (tokenizer.require(role, "BERT") for role in ("cls", "sep", "mask"))
    second = int(config.token_types != 1)  # a model without types is exported with two
    backend.post_processor = processors.TemplateProcessing(
        single="cls $A sep",
        pair=f"cls $A sep $B:{second} sep:{second}",
        special_tokens=[
            {"id": role, "ids": [token], "tokens": [tokenizer.pieces[token]]}
            for role, token in (("cls", cls), ("sep", sep))
        ],
    )
    known = backend.get_added_tokens_decoder()
    roles = [token for token in tokenizer.special.values() if token != mask and token not in known]
    backend.add_special_tokens([tokenizer.pieces[token] for token in roles])
    # Where a piece holds the space before its word, the mask stands for that space too.
    spelling, rules = tokenizer.pieces[mask], backend.normalizer
    marks_starts = bool(rules) and rules.normalize_str("a").startswith(_SPACE)
    if marks_starts:
        # Cut out before the text is normalised, the mask would make what follows a new text.
        written = re.escape(rules.normalize_str(spelling).removeprefix(_SPACE))
        restore = normalizers.Replace(Regex(f"{_SPACE}?{written}"), spelling)
        backend.normalizer = normalizers.Sequence([rules, restore])
    spaced = AddedToken(spelling, lstrip=True, normalized=marks_starts, special=True)
    backend.add_special_tokens([spaced])


def _of_bytes(tokenizer: ByteTokenizer) -> tokenizers.Tokenizer:
    """Byte-level BPE without merges. It spells a byte as itself if that is a visible character,
    and the others in order from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (letter for letter in alphabet if ord(letter) > 255)
    spellings = [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]
    special = tokenizer.pieces[: tokenizer.FIRST_BYTE]
    ids = {piece: token for token, piece in enumerate([*special, *spellings])}
    backend = tokenizers.Tokenizer(models.BPE(ids, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return backend


def _of_sentencepiece(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    proto = sentencepiece_proto(tokenizer)
    trained, rules, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    of_text = (kinds.NORMAL, kinds.USER_DEFINED)
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type in of_text}
    whole = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    marks = [piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    cuts: list[pre_tokenizers.PreTokenizer] = []
    swaps: list[normalizers.Normalizer] = []
    model: models.Model
    if trained.model_type == trained.UNIGRAM:
        lowest = min(scores.values())  # for bytes and marks, which no spelling in a text may give
        vocabulary = [(piece, scores.get(piece, 20 * lowest)) for piece in tokenizer.pieces]
        model = models.Unigram(vocabulary, trained.unk_id, byte_fallback=trained.byte_fallback)
        # Unknown characters score lower still, so a mark that has one is broken at it.
        if unknown := _unknown_in(marks, scores):
            if trained.byte_fallback:
                cuts.append(pre_tokenizers.Split(Regex(unknown), "isolated"))
            else:
                swaps.append(normalizers.Replace(Regex(unknown), _NO_LETTER))
    elif trained.model_type == trained.BPE:
        model = models.BPE(
            {piece: token for token, piece in enumerate(tokenizer.pieces)},
            _merges(scores),
            unk_token=tokenizer.pieces[trained.unk_id],
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
            ignore_merges=bool(whole),
        )
        if whole:  # no merges lead to these
            longest_first = map(re.escape, sorted(whole, key=len, reverse=True))
            cuts.append(pre_tokenizers.Split(Regex("|".join(longest_first)), "isolated"))
    else:
        raise UserError(f"The tokenizer {tokenizer.name} is neither a unigram nor a BPE model.")
    steps: list[normalizers.Normalizer] = (
        [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    )
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")]
    steps += [normalizers.Prepend(_SPACE)] * rules.add_dummy_prefix
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE), *swaps])
    if cuts:
        backend.pre_tokenizer = cuts[0]
    first_space = decoders.Strip(" ", int(rules.add_dummy_prefix))
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), first_space]
    )
    backend.add_special_tokens(marks)
    return backend


def _unknown_in(marks: list[str], scores: dict[str, float]) -> str:
    """A pattern for the first character of each mark that is no piece."""
    places = ((m, next((at for at, c in enumerate(m) if c not in scores), None)) for m in marks)
    return "|".join(
        f"(?<={re.escape(mark[:at])}){re.escape(mark[at])}(?={re.escape(mark[at + 1 :])})"
        for mark, at in places
        if at is not None
    )


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins first the two neighbours that make the piece with the highest score."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
