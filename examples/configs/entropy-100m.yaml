# BLT's entropy model: a byte-level GPT of 100 million parameters, for `megalm patch`.
#   torchrun --nproc-per-node 8 examples/pretrain_gpt.py \
#     --config examples/configs/entropy-100m.yaml data.blend=corpus.jsonl
model:
  family: gpt
  layers: 14
  hidden_size: 768
  heads: 12
  ffn_size: 2048
  activation: swiglu
  norm: rmsnorm
  positions: rope
  bias: false
  tie_embeddings: false
  window: 512
  isolate_documents: true
  init_std: 0.036
  scale_residual_init: false
tokenizer:
  name: bytes
data:
  blend: corpus.jsonl
  split: "998,1,1"
  seq_length: 8192
train:
  steps: 100000
  global_batch_size: 16
  micro_batch_size: 2
  precision: bf16
optimizer:
  lr: 4.0e-4
  weight_decay: 0.1
  clip: 10.0
schedule:
  warmup_steps: 500
checkpoint:
  every: 5000
eval:
  every: 5000
