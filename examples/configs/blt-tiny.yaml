# A Byte Latent Transformer that trains on a CPU, with nothing to download or prepare.
# Its sizes allow 2-way data, tensor and pipeline parallelism.
model:
  family: blt
  layers: 4
  hidden_size: 64
  heads: 4
  ffn_size: 176
  local: {hidden_size: 32, heads: 4, ffn_size: 96, encoder_layers: 1, decoder_layers: 2, window: 16}
  cross: {slots: 4}
  ngrams: {rows: 102}
  patching: {mode: space}  # use mode: entropy for data from `megalm patch`
  row_bytes: 224
data:
  blend: demo:text
  split: "90,5,5"
  seq_length: 28  # in patches, not bytes
train:
  steps: 100
  global_batch_size: 8
  micro_batch_size: 2
  precision: fp32
optimizer:
  lr: 5.0e-3
schedule:
  warmup_steps: 10
checkpoint:
  every: 50
eval:
  every: 50
  batches: 4
