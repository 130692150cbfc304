# The 1B Byte Latent Transformer: 1.5 billion parameters and 3.1 billion in its n-gram tables.
# The sizes are those of transformers' BltConfig; the recipe is the 7B model's, on a tenth of the
# patches. Patch your text first (docs/blt.md), then:
#   torchrun --nproc-per-node 8 examples/pretrain_blt.py --config examples/configs/blt-1b.yaml
model:
  family: blt
  layers: 25
  hidden_size: 2048
  heads: 16
  local: {hidden_size: 1024, heads: 16, encoder_layers: 1, decoder_layers: 9, window: 512}
  cross: {slots: 2}
  ngrams: {rows: 500002}
  row_bytes: 24576
data:
  blend: data/corpus  # the --output-prefix of `megalm patch`
  split: "998,1,1"
  seq_length: 4096  # in patches, not bytes
train:
  steps: 96000
  global_batch_size: 256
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
