# A BERT that trains on a CPU in under a minute, with nothing to download or prepare.
# Its sizes allow 2-way data, tensor and pipeline parallelism.
model:
  family: bert
  layers: 4
  hidden_size: 64
  heads: 4
  sentence_order: true
tokenizer:
  name: demo:wordpiece
data:
  blend: demo:text
  split: "90,5,5"
  seq_length: 64
train:
  steps: 100
  global_batch_size: 16
  micro_batch_size: 4
  precision: fp32
optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 10
checkpoint:
  every: 50
eval:
  every: 50
  batches: 4
