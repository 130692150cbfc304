"""`transformers` 4.57 gives the logits and ids of release 5, for each folder that we write."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import torch
import transformers as hf

from megalm.cli import main
from megalm.data import demo
from megalm.data.tokenizers.framing import Framing
from megalm.data.tokenizers.load import load_tokenizer
from megalm.data.tokenizers.train import TokenizerOptions, train_tokenizer
from megalm.export.transformers4 import adapt_for_transformers4, with_transformers4_keys
from tests.export import older_reader
from tests.export.helpers import LLAMA, OLDER, config_of, export, needs_older
from tests.export.hf_models import GROUPED, IDS, LLAMA3, SETTINGS, SHAPE, WINDOW, YARN
from tests.helpers import train, write_short_texts
from tests.models.blt.helpers import META_BLT, META_ENTROPY, write_meta_model
from tests.models.helpers import randomized

pytestmark = pytest.mark.extra

TEXTS = [
    "The value of x",
    "a  second\ntext",
    " Åsa ﬁ 日本 😀",
    "in  1987 the",
    "so <mask> it <|endoftext|> [MASK] </s>",
]
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
EXPERTS = GROUPED | WINDOW | {"num_experts_per_tok": 2, "head_dim": 8}
MODELS = SETTINGS | {
    "Bert": SHAPE,
    "MegatronBert": SHAPE,
    "GPT2": {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 48} | IDS,
    "Mistral": SETTINGS["Mistral"] | {"rope_parameters": LINEAR},
    "Qwen3": SETTINGS["Qwen3"] | WINDOW | {"layer_types": ALTERNATING, "rope_parameters": LLAMA3},
    "Mixtral": EXPERTS | {"num_local_experts": 3, "rope_parameters": YARN},
    "Qwen3Moe": EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8, "rope_parameters": LINEAR},
    "ModernBert": SETTINGS["ModernBert"]
    | {
        "layer_types": ALTERNATING[::-1],
        "rope_parameters": {
            "full_attention": YARN,
            "sliding_attention": YARN | {"rope_theta": 7.0},
        },
    },
}
# Each class of tokenizer adjusts its tokenizer.json in a way of its own.
TOKENIZERS = {
    "Bert": ("wordpiece", "BertTokenizer", {"do_lower_case": False}),
    "MegatronBert": ("wordpiece", "BertTokenizer", {"do_lower_case": True}),
    "Roberta": ("bpe", "RobertaTokenizer", {"add_prefix_space": True, "unk_token": "<pad>"}),
    "XLMRoberta": ("unigram", "XLMRobertaTokenizer", {}),
    "GPT2": ("bpe", "GPT2Tokenizer", {"extra_special_tokens": ["<cls>"]}),
    "Llama": ("sentencepiece", "LlamaTokenizer", {}),
    "Qwen2": ("bpe", "Qwen2Tokenizer", {}),
}
LEARNT = ("wordpiece", "bpe", "unigram", "smiles")
CASES = [
    *(f"{kind} {name}" for kind in ("exported", "resaved") for name in MODELS),
    *(f"learnt {kind}" for kind in LEARNT),
    *(f"framed {kind}" for kind in ("sentencepiece", "spaced", "bytes")),
    "exported Blt",
    "trained Qwen2",
    "finetuned ModernBert",
    "finetuned DistilBert",
    "published tokenizer.json",
    "published tokenizer.model",
]


def write_tokenizers(directory):
    documents = demo.documents()[:30]
    for kind in LEARNT:
        train_tokenizer(
            TokenizerOptions(kind, 380 if kind == "unigram" else 290), documents, directory / kind
        )
    (directory / "sentencepiece").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents),
        model_prefix=str(directory / "sentencepiece/tokenizer"),
        vocab_size=380,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    spaced = tokenizers.Tokenizer.from_file(str(directory / "bpe/tokenizer.json"))
    spaced.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    (directory / "spaced").mkdir()
    spaced.save(str(directory / "spaced/tokenizer.json"))
    settings = {"extra_special_tokens": ["<cls>", "<sep>"]}
    (directory / "spaced/tokenizer_config.json").write_text(json.dumps(settings))


def write_model(directory, name):
    """Save a model and its tokenizer as release 5 does, and return the class that loads it."""
    auto = "AutoModelForMaskedLM" if "bert" in name.lower() else "AutoModelForCausalLM"
    settings = json.loads(json.dumps(MODELS[name] | {"vocab_size": 400}))
    model = getattr(hf, auto).from_config(getattr(hf, f"{name}Config")(**settings))
    randomized(model).save_pretrained(directory / name)
    kind, tokenizer_class, options = TOKENIZERS.get(name, ("bpe", "AutoTokenizer", {}))
    tokenizer = getattr(hf, tokenizer_class).from_pretrained(directory / kind, **options)
    tokenizer.save_pretrained(directory / name)
    return auto


def write_as_published(directory, name, file):
    """Save a model with a tokenizer of release 4's days, whose class release 5 builds otherwise."""
    folder = directory / f"published-{name}"
    folder.mkdir()
    for part in ("config.json", "model.safetensors"):
        shutil.copy(directory / name / part, folder)
    if file == "tokenizer.model":
        shutil.copy(directory / "sentencepiece" / file, folder)
    else:
        backend = tokenizers.Tokenizer.from_file(str(directory / "bpe" / file))
        steps = [tokenizers.pre_tokenizers.Split("t", "isolated"), backend.pre_tokenizer]
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
        backend.save(str(folder / file))
    settings = {"tokenizer_class": f"{name}Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """For each case: what 4.57 and 5 make of the written folder, and what 5 made of its source."""
    directory = tmp_path_factory.mktemp("older")
    ids = torch.randint(5, 260, (2, 40), generator=torch.Generator().manual_seed(0))
    requests, sources = {}, {}

    def ask(case, folder, auto=None):
        requests[case] = {"folder": str(folder), "texts": TEXTS, "auto": auto}
        requests[case]["inputs"] = {"input_ids": ids}

    write_tokenizers(directory)
    for kind in LEARNT:
        ask(f"learnt {kind}", directory / kind)
    for kind in ("sentencepiece", "spaced", "bytes"):
        tokenizer = load_tokenizer(kind if kind == "bytes" else str(directory / kind))
        folder = directory / f"framed-{kind}"
        folder.mkdir()
        Framing(tokenizer, [], 48).save(folder)
        ask(f"framed {kind}", folder)
    for name in MODELS:
        auto, source = write_model(directory, name), directory / name
        ask(f"exported {name}", export(source, directory / f"exported-{name}", "--no-check"), auto)
        ask(f"resaved {name}", source, auto)
        expected = older_reader.read(**requests[f"resaved {name}"])
        sources |= {f"exported {name}": expected, f"resaved {name}": expected}
        adapt_for_transformers4(source)

    entropy = {"patching_mode": "entropy", "patching_threshold": 5.0}
    windows = {
        "exported Blt": (None, None),
        "local window": (9, None),
        "entropy window": (None, 12),
    }
    for case, (local, of_entropy) in windows.items():
        source = directory / f"{case} source"
        write_meta_model(source, META_BLT | entropy | {"local_attention_window_len": local})
        write_meta_model(source / "entropy_model", META_ENTROPY | {"sliding_window": of_entropy})
        ask(case, export(source, directory / case), "AutoModelForCausalLM")

    for name, file in (("GPT2", "tokenizer.json"), ("Llama", "tokenizer.model")):
        source = write_as_published(directory, name, file)
        ask(f"published {file}", export(source, directory / f"from-{file}"))
        sources[f"published {file}"] = older_reader.read(source, TEXTS)

    # Its tokenizer is not Qwen's, which takes an `auto_map` to keep.
    settings = config_of(directory, {"family": "gpt", **LLAMA, "qkv_bias": True, "vocab_size": 400})
    text = f"data.blend={write_short_texts(directory)}", "data.seq_length=40"
    run = train(*settings, *text, f"tokenizer.name={directory}/sentencepiece")
    ask("trained Qwen2", export(run, directory / "trained"), "AutoModelForCausalLM")

    records = [{"text": f"text {n}", "label": "ab"[n % 2]} for n in range(20)]
    labelled = directory / "labelled.jsonl"
    labelled.write_text("\n".join(map(json.dumps, records)))
    flags = f"--train={labelled}", f"--to={directory}/tuned", "--epochs=1"
    main(["finetune", str(directory / "exported-ModernBert"), *flags])
    ask("finetuned ModernBert", directory / "tuned", "AutoModelForSequenceClassification")
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 400}
    hf.DistilBertModel(hf.DistilBertConfig(**sizes)).save_pretrained(directory / "distil")
    hf.BertTokenizer.from_pretrained(directory / "wordpiece").save_pretrained(directory / "distil")
    settings = {"tokenizer_class": "BertTokenizer"}  # which gives token types
    (directory / "distil/tokenizer_config.json").write_text(json.dumps(settings))
    main(["finetune", str(directory / "distil"), *flags[::2], f"--to={directory}/tuned-distil"])
    ask("finetuned DistilBert", directory / "tuned-distil", "AutoModelForSequenceClassification")
    requests["finetuned DistilBert"]["inputs"] = None  # so that its tokenizer makes them

    file = directory / "requests.pt"
    torch.save(requests, file)
    environment = os.environ | {"PYTHONPATH": str(OLDER)}
    subprocess.run([sys.executable, "-P", older_reader.__file__, file], env=environment, check=True)
    older = torch.load(file)
    return {
        case: (older[case], older_reader.read(**request), sources.get(case))
        for case, request in requests.items()
    }


@needs_older
@pytest.mark.parametrize("case", CASES)
def test_both_releases_give_the_logits_and_ids_of_the_source(answers, case):
    older, newer, source = answers[case]
    assert "error" not in older, older["error"]
    expected = source or newer
    for found in (older, newer):
        assert found["encodings"] == expected["encodings"]
        assert found["pair"] == expected["pair"]
        if "logits" in expected:
            torch.testing.assert_close(found["logits"], expected["logits"], atol=1e-4, rtol=1e-4)


@needs_older
@pytest.mark.parametrize("case", ["local window", "entropy window"])
def test_the_older_release_refuses_a_blt_whose_windows_it_lacks(answers, case):
    older, newer, _ = answers[case]
    assert "needs transformers 5.27" in older["error"]
    assert newer["logits"].isfinite().all()


@needs_older
def test_the_older_release_keeps_a_scaled_modernbert_from_flash_attention(answers):
    for case in ("exported ModernBert", "finetuned ModernBert"):
        older, newer, _ = answers[case]
        assert (older["asked_attention"], newer["asked_attention"]) == ("sdpa", None)


@pytest.mark.parametrize(
    ("local", "first"), [((0, 1, 1), 1), ((1, 1, 1), 0), ((0, 0, 0), 3), ((1, 0, 1), None)]
)
def test_a_qwens_first_window_is_named_only_if_all_later_layers_have_one(local, first):
    layer_types = ["sliding_attention" if is_local else "full_attention" for is_local in local]
    settings = with_transformers4_keys({"model_type": "qwen3", "layer_types": layer_types})
    assert settings.get("max_window_layers") == first
