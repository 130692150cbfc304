"""NeMo's GPT configs translate to the models that they describe, or are refused."""

import json

import pytest

from megalm.config.parse import flatten_settings, merge_into, nest_dotted_keys
from megalm.dialects.read_config import read_config
from megalm.errors import UserError
from megalm.plan.parameters import parameter_count

RECIPE = {
    "name": "megatron_gpt",
    "trainer.max_steps": 1000,
    "model.micro_batch_size": 2,
    "model.global_batch_size": 8,
    "model.encoder_seq_length": 1024,
    "model.max_position_embeddings": "${.encoder_seq_length}",
    "model.num_layers": 12,
    "model.hidden_size": 768,
    "model.num_attention_heads": 12,
    "model.ub_tp_comm_overlap": False,
    "model.tokenizer.type": "GPT2BPETokenizer",
    "model.data.data_prefix": [1.0, "corpus"],
    "model.optim.lr": 2e-4,
}
LLAMA = {
    "name": "megatron_llama",
    "model.mcore_gpt": True,
    "model.num_layers": 32,
    "model.hidden_size": 4096,
    "model.ffn_hidden_size": 14336,
    "model.num_attention_heads": 32,
    "model.num_query_groups": 8,
    "model.normalization": "rmsnorm",
    "model.activation": "fast-swiglu",
    "model.bias": False,
    "model.position_embedding_type": "rope",
    "model.rotary_base": 500000,
    "model.scale_positional_embedding": True,
    "model.share_embeddings_and_output_weights": False,
}


def read_recipe(folder, changes):
    tree = nest_dotted_keys(RECIPE)
    merge_into(nest_dotted_keys(changes), tree)
    file = folder / "recipe.json"
    file.write_text(json.dumps(tree))
    return read_config(file)


@pytest.mark.parametrize(
    ("changes", "tokens", "published"), [({}, 50257, 124_439_808), (LLAMA, 128256, 8_030_261_248)]
)
def test_gpt2_and_llama_3_have_their_published_sizes(tmp_path, changes, tokens, published):
    config, report = read_recipe(tmp_path, changes | {"model.make_vocab_size_divisible_by": 1})
    assert parameter_count(config.resolve_defaults(tokens).model) == published
    assert report.dialect == "nemo" and "model.ub_tp_comm_overlap" in str(report.ignored)


def test_rope_window_and_document_masking_are_translated(tmp_path):
    resets = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
    changes = {f"model.data.{key}": True for key in resets} | {"model.window_size": [99, 0]}
    config, _ = read_recipe(
        tmp_path, LLAMA | changes | {"restore_from_path": str(tmp_path / "a.nemo")}
    )
    expected = {
        "model.rope_base": 500000,
        "model.rope_scaling.rope_type": "llama3",
        "model.window": 100,
        "model.isolate_documents": True,
        "train.init_from": str(tmp_path / "a.nemo"),
    }
    assert expected.items() <= dict(flatten_settings(config.model_dump(mode="json"))).items()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.rotary_percentage", 0.5),
        ("model.activation", "squared-relu"),
        ("model.position_embedding_type", "alibi"),
        ("model.transformer_block_type", "normformer"),
        ("model.num_moe_experts", 8),
        ("model.data.eod_mask_loss", True),
        ("model.logit_softcap", 30),
    ],
)
def test_another_model_is_refused_by_its_key(tmp_path, key, value):
    with pytest.raises(UserError, match=f"{key} is"):
        read_recipe(tmp_path, LLAMA | {key: value})


def test_the_decay_of_a_zero_centered_norm_is_noted(tmp_path):
    changes = {"model.normalization": "layernorm1p", "model.do_layer_norm_weight_decay": True}
    _, report = read_recipe(tmp_path, LLAMA | changes)
    assert any("decays it toward 1" in note for note in report.notes())


def test_document_masking_needs_eod_mask_loss_which_is_off_by_default(tmp_path):
    resets = {f"model.data.reset_{key}": True for key in ("position_ids", "attention_mask")}
    with pytest.raises(UserError, match="eod_mask_loss is not set, which means false"):
        read_recipe(tmp_path, LLAMA | resets | {"model.data.eod_mask_loss": None})
