"""The peers on `transformers`' BERT, GPT-2, Llama and BLT, in the usual PyTorch loop."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peer_inputs import LOSS_SCALE, LR, Batch, Step, has_order_head, random_ids
from torch import Tensor
from workloads import MICRO_BATCHES, Workload


def autocast_step(work: Workload, model: Any, losses: Sequence[Callable[[], Tensor]]) -> Step:
    """Return the usual PyTorch step. Each of `losses` runs one micro-batch's forward pass."""
    is_fp16 = work.precision == "fp16"
    optimizers = optimizers_of(work, model)
    scaler = torch.amp.GradScaler(init_scale=LOSS_SCALE, enabled=is_fp16)

    def step() -> Tensor:
        for forward in losses:
            with torch.autocast("cuda", torch.float16 if is_fp16 else torch.bfloat16):
                loss = forward()
            scaler.scale(loss / len(losses)).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        return loss

    return step


def optimizers_of(work: Workload, model: Any) -> list[torch.optim.Optimizer]:
    if work.optimizer.get("name") != "muon":
        return [torch.optim.AdamW(model.parameters(), lr=LR, fused=True)]
    matrices, rest = [], []
    for name, parameter in model.named_parameters():
        if ".layers." in name and parameter.ndim == 2:
            matrices.append(parameter)
        else:
            rest.append(parameter)
    muon = torch.optim.Muon(matrices, lr=LR, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.AdamW(rest, lr=LR, fused=True)]


def transformers_model(shape: dict[str, Any], vocabulary: int | None, length: int) -> Any:
    """Return the `transformers` model for megalm's `model` section, on the default device."""
    import transformers as hf

    sizes = {
        "vocab_size": vocabulary,
        "hidden_size": shape["hidden_size"],
        "intermediate_size": shape.get("ffn_size", 4 * shape["hidden_size"]),
        "num_hidden_layers": shape["layers"],
        "num_attention_heads": shape["heads"],
    }
    if shape["family"] == "bert" and shape.get("positions") == "rope":
        marks = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
        return hf.ModernBertForMaskedLM(hf.ModernBertConfig(**sizes, **marks))
    if shape["family"] == "bert":
        kind = hf.BertForPreTraining if has_order_head(shape) else hf.BertForMaskedLM
        return kind(hf.BertConfig(**sizes))
    if shape.get("positions") == "rope":
        config = hf.LlamaConfig(**sizes, num_key_value_heads=shape["kv_heads"], use_cache=False)
        return hf.LlamaForCausalLM(config)
    config = hf.GPT2Config(
        vocab_size=vocabulary,
        n_positions=length,
        n_embd=shape["hidden_size"],
        n_layer=shape["layers"],
        n_head=shape["heads"],
        activation_function="gelu",
        use_cache=False,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    return hf.GPT2LMHeadModel(config)


def build_no_causal_mask(model: Any) -> None:
    """Without a mask, SDPA takes its causal kernel, which does half of the work.

    `transformers` builds one whenever it cannot rule out packed rows or an export: under
    `torch.compile`, and on the null GPU.
    """
    vars(sys.modules[type(model).__module__])["create_causal_mask"] = lambda *_, **__: None


def transformers_step(work: Workload, batches: list[Batch], compiled: bool) -> Step:
    with torch.device("cuda"):
        model = transformers_model(work.model, work.vocabulary, work.length).train()
    if work.model["family"] == "gpt":
        build_no_causal_mask(model)
    forward = torch.compile(model) if compiled else model
    widths_vary = len({batch.ids.shape for batch in batches}) > 1

    def loss_of(batch: Batch) -> Tensor:
        inputs = {"input_ids": batch.ids, "labels": batch.ids.masked_fill(~batch.scored, -100)}
        if work.model["family"] == "bert":
            inputs["attention_mask"] = batch.real
        if widths_vary:  # torch would find this out too, after compiling once in vain
            for tensor in inputs.values():
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        if has_order_head(work.model):
            inputs["next_sentence_label"] = batch.order
        return forward(**inputs).loss

    return autocast_step(work, model, [partial(loss_of, batch) for batch in batches])


def blt_step(work: Workload, compiled: bool) -> tuple[Step, int]:
    """Rows have no padding, and patches of 4.5 bytes on average. The tokens are bytes."""
    import transformers as hf

    sizes = [1] + [4, 5] * (work.length // 2 - 1) + [9]
    patch_lengths = torch.tensor([sizes] * work.rows, device="cuda")
    rows = random_ids(work, (MICRO_BATCHES, work.rows, sum(sizes))).cuda()
    shape = work.model
    local = {
        "hidden_size": shape["local"]["hidden_size"],
        "num_attention_heads": shape["local"]["heads"],
        "intermediate_size": shape["local"]["hidden_size"] * 11 // 4,
        "hidden_size_global": shape["hidden_size"],
    }
    config = hf.BltConfig(
        patch_in_forward=False,
        local_attention_window_len=None,  # a window takes a dense mask, at twice the work of none
        use_cache=False,
        encoder_hash_byte_group_vocab=shape["ngrams"]["rows"],
        encoder_config=local,
        decoder_config=local | {"num_hidden_layers": shape["local"]["decoder_layers"]},
        global_config={
            "hidden_size": shape["hidden_size"],
            "num_attention_heads": shape["heads"],
            "intermediate_size": shape["hidden_size"] * 11 // 4,
            "num_hidden_layers": shape["layers"],
        },
    )
    with torch.device("cuda"):
        model = hf.BltForCausalLM(config).train()
    build_no_causal_mask(model)
    if compiled:  # layer by layer, as the code between the layers breaks the graph
        for module in model.modules():
            if type(module).__name__ in ("BltTransformerLayer", "BltCrossAttention"):
                module.compile()

    def loss_of(ids: Tensor) -> Tensor:
        logits = model(ids[:, :-1], patch_lengths=patch_lengths, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())

    step = autocast_step(work, model, [partial(loss_of, ids) for ids in rows])
    return step, rows[..., 1:].numel()
