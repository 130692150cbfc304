# Llama-3-8B, of 8,030,261,248 parameters. The sizes, initial deviation, batch and optimizer are those of
# examples/llama/train_llama3_8b_h100_fp8.sh in github.com/NVIDIA/Megatron-LM, and the RoPE base is that
# of the published model. The run is shorter. The tokenizer needs a hub login.
#   torchrun --nproc-per-node 8 examples/pretrain_gpt.py \
#     --config examples/configs/llama3-8b.yaml data.blend=corpus.jsonl
model:
  family: gpt
  layers: 32
  hidden_size: 4096
  heads: 32
  kv_heads: 8
  ffn_size: 14336
  activation: swiglu
  norm: rmsnorm
  bias: false
  positions: rope
  rope_base: 500000
  vocab_size: 128256
  tie_embeddings: false
  isolate_documents: true
  init_std: 0.0134
tokenizer:
  name: meta-llama/Meta-Llama-3-8B
data:
  blend: corpus.jsonl
  split: "998,1,1"
  seq_length: 8192
train:
  tokens: 1.6e+11
  global_batch_size: 128
  micro_batch_size: 1
  precision: bf16
optimizer:
  lr: 1.5e-4
  weight_decay: 0.1
schedule:
  warmup_steps: 2000
  final_lr: 1.0e-5
parallel:
  tensor: 2
  sequence: true
checkpoint:
  every: 1000
