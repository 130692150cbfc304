# A Byte Latent Transformer for a CPU and a megabyte of text. See docs/blt.md.
model:
  family: blt
  layers: 4
  hidden_size: 128
  heads: 4
  ffn_size: 256
  local: {hidden_size: 64, heads: 4, ffn_size: 192, encoder_layers: 1, decoder_layers: 2, window: 32}
  cross: {slots: 2}
  ngrams: {sizes: [2, 3, 4], rows: 5003}
data:
  blend: data/corpus  # the --output-prefix of `megalm patch`
  split: "96,2,2"
  seq_length: 64  # in patches, not bytes
train:
  steps: 600
  global_batch_size: 8
  micro_batch_size: 4
  precision: fp32
optimizer:
  lr: 5.0e-3
  weight_decay: 0.1
schedule:
  warmup_steps: 30
checkpoint:
  every: 200
eval:
  every: 200
log:
  every: 50
