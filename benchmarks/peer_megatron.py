"""The `megatron` peer: Megatron-Core's stock models on Transformer Engine's layers."""

import torch
import torch.nn.functional as F
from peer_inputs import LOSS_SCALE, LR, Batch, Step, has_order_head
from torch import Tensor
from workloads import Workload


def megatron_step(work: Workload, batches: list[Batch]) -> Step:
    import torch.distributed as dist
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.bert import bert_layer_specs
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    is_causal, is_fp16 = work.model["family"] == "gpt", work.precision == "fp16"
    dtype = torch.float16 if is_fp16 else torch.bfloat16
    precision = {"fp16": is_fp16, "bf16": not is_fp16, "params_dtype": dtype}
    dropout = 0.0 if is_causal else 0.1
    config = TransformerConfig(
        num_layers=work.model["layers"],
        hidden_size=work.model["hidden_size"],
        num_attention_heads=work.model["heads"],
        hidden_dropout=dropout,
        attention_dropout=dropout,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        masked_softmax_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="native" if is_fp16 else "te",  # the latter refuses fp16
        **precision,
    )
    shape = {
        "vocab_size": work.vocabulary,
        "max_sequence_length": work.length,
        "share_embeddings_and_output_weights": True,
    }
    if is_causal:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
        model = GPTModel(config, spec, **shape)
    else:
        spec = bert_layer_specs.get_bert_layer_with_transformer_engine_spec()
        model = BertModel(config, 2, spec, add_binary_head=has_order_head(work.model), **shape)
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=not is_fp16)
    model = DistributedDataParallel(config, ddp_config, model.cuda().to(dtype))
    optimizer_config = OptimizerConfig(lr=LR, initial_loss_scale=LOSS_SCALE, **precision)
    optimizer = get_megatron_optimizer(optimizer_config, [model], use_gloo_process_groups=False)
    positions = torch.arange(work.length, device="cuda").expand(work.rows, -1)

    def step() -> Tensor:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        for ids, real, scored, order in batches:
            if is_causal:
                loss = model(ids, positions, None, labels=ids.roll(-1, 1)).float().mean()
            else:
                losses, logits = model(ids, real.long(), torch.zeros_like(ids), lm_labels=ids)
                loss = (losses.float() * scored).sum() / scored.sum()
                if has_order_head(work.model):
                    loss = loss + F.cross_entropy(logits.float(), order)
            optimizer.scale_loss(loss / len(batches)).backward()
        model.finish_grad_sync()
        optimizer.step()
        return loss

    return step
