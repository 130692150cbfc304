# What `megalm demo` trains, in runs/demo.
model:
  family: bert
  layers: 2
  hidden_size: 128
  heads: 4
  ffn_size: 256
  dropout: 0.0
  attention_dropout: 0.0
  embedding_norm: true
  sentence_order: false
  masking: {unit: token, rate: 0.25}
tokenizer: {name: "demo:wordpiece"}
data: {blend: "demo:text", split: "97,3,0", split_order: random, seq_length: 32}
train: {steps: 1200, global_batch_size: 32, micro_batch_size: 32, precision: fp32}
optimizer: {lr: 3.0e-3}
schedule: {kind: wsd, warmup_steps: 50, decay_share: 0.3}
eval: {every: 400}
log: {every: 100}
checkpoint: {every: 400, keep: 1}
