# An entropy model for a CPU and a megabyte of text. See docs/blt.md.
model:
  family: gpt
  layers: 2
  hidden_size: 64
  heads: 4
  ffn_size: 192
  activation: swiglu
  norm: rmsnorm
  positions: rope
  bias: false
  tie_embeddings: false
  window: 32
  isolate_documents: true
  init_std: 0.08
tokenizer:
  name: bytes
data:
  blend: demo:text
  split: "96,2,2"
  seq_length: 128
train:
  steps: 500
  global_batch_size: 16
  micro_batch_size: 8
  precision: fp32
optimizer:
  lr: 8.0e-3
schedule:
  warmup_steps: 20
eval:
  every: 250
log:
  every: 50
