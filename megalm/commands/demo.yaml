# What `megalm demo` trains, in runs/demo. Short rows and a wide initialisation let so small a
# model learn to use its neighbours within a minute.
model:
  family: bert
  layers: 2
  hidden_size: 128
  heads: 4
  ffn_size: 256
  max_positions: 32
  init_std: 0.06
  dropout: 0.0
  attention_dropout: 0.0
  norm_position: post
  sentence_order: false
  masking: {unit: token, rate: 0.25}
tokenizer: {name: "demo:wordpiece"}
data: {blend: "demo:text", split: "97,3,0", split_order: random, seq_length: 16}
train: {steps: 500, global_batch_size: 64, micro_batch_size: 64, precision: fp32}
optimizer: {lr: 3.0e-3}
schedule: {kind: wsd, warmup_steps: 50, decay_share: 0.3}
eval: {every: 250}
log: {every: 50}
checkpoint: {every: 250, keep: 1}
