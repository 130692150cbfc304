# ModernBERT-base, of 149,655,232 parameters. The model is that of answerdotai/ModernBERT-base, and the
# training follows yamls/modernbert/modernbert-base-pretrain.yaml in github.com/AnswerDotAI/ModernBERT.
# That recipe has StableAdamW, dropout after the attention, and a global RoPE base of 10,000 until it
# extends the context.
#   torchrun --nproc-per-node 8 examples/pretrain_bert.py \
#     --config examples/configs/modernbert-base.yaml data.blend=corpus.jsonl
model:
  family: bert
  layers: 22
  hidden_size: 768
  heads: 12
  ffn_size: 1152
  activation: geglu
  bias: false
  norm_bias: false
  embedding_norm: true
  skip_first_norm: true
  positions: rope
  rope_base: 160000
  local_rope_base: 10000
  window: 65  # 64 tokens to each side
  window_pattern: [global, local, local]
  max_positions: 8192
  vocab_size: 50368
  token_types: 0
  sentence_order: false
  dropout: 0.0
  attention_dropout: 0.0
  masking: {unit: token, rate: 0.3}
tokenizer:
  name: answerdotai/ModernBERT-base
data:
  blend: corpus.jsonl
  split: "998,1,1"
  split_order: random
  seq_length: 1024
train:
  tokens: 1.719e+12
  global_batch_size: 4608
  rampup_batch_size: [384, 384, 48828125]  # over 50 billion tokens of full samples
  micro_batch_size: 48
  precision: bf16
optimizer:
  lr: 8.0e-4
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 1.0e-5
  decay_ignores_peak: true
schedule:
  kind: constant
  warmup_share: 0.001745  # 3 billion tokens
checkpoint:
  every: 4000
eval:
  every: 4000
