# TinyLlama-1.1B, of 1,100,048,384 parameters. The model, batch, peak rate and schedule are those in the
# README of github.com/jzhang38/TinyLlama, which trains on 3 trillion tokens.
#   torchrun --nproc-per-node 8 examples/pretrain_gpt.py \
#     --config examples/configs/llama-1b.yaml data.blend=corpus.jsonl
model:
  family: gpt
  layers: 22
  hidden_size: 2048
  heads: 32
  kv_heads: 4
  ffn_size: 5632
  activation: swiglu
  norm: rmsnorm
  bias: false
  positions: rope
  vocab_size: 32000
  tie_embeddings: false
tokenizer:
  name: TinyLlama/TinyLlama_v1.1
data:
  blend: corpus.jsonl
  split: "998,1,1"
  seq_length: 2048
train:
  tokens: 2.2e+10
  global_batch_size: 1024
  micro_batch_size: 8
  precision: bf16
optimizer:
  lr: 4.0e-4
  weight_decay: 0.1
schedule:
  warmup_steps: 2000
checkpoint:
  every: 1000
