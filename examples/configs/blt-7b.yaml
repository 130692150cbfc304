# The 7B Byte Latent Transformer: 6.7 billion parameters and 3.8 billion in its n-gram tables,
# trained on a trillion patches. Patch your text first (docs/blt.md), and see what a layout needs:
#   megalm check --config examples/configs/blt-7b.yaml --world-size 256 parallel.tensor=2 parallel.sequence=true
model:
  family: blt
  layers: 32
  hidden_size: 4096
  heads: 32
  local: {hidden_size: 1280, heads: 20, encoder_layers: 1, decoder_layers: 6, window: 512}
  cross: {slots: 4}
  ngrams: {rows: 500002}
  row_bytes: 24576
data:
  blend: data/corpus  # the --output-prefix of `megalm patch`
  split: "998,1,1"
  seq_length: 4096  # in patches, not bytes
train:
  steps: 240000
  global_batch_size: 1024
  micro_batch_size: 1
  precision: bf16
optimizer:
  lr: 4.0e-4
  weight_decay: 0.1
schedule:
  warmup_steps: 2000
  final_ratio: 0.01
checkpoint:
  every: 1000
eval:
  every: 1000
  batches: 2
