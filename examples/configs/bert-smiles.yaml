# An 8-layer BERT on molecules, by academic-budget-bert's recipe.
#   megalm tokenizer --input molecules.csv --kind smiles --vocab-size 2368 --to smiles-tokenizer
#   torchrun --nproc-per-node 8 examples/pretrain_bert.py --config examples/configs/bert-smiles.yaml
model:
  family: bert
  layers: 8
  hidden_size: 512
  heads: 8
  vocab_size: 2368  # room for MoLFormer's 2,362 tokens; null takes your tokenizer's size
  norm_eps: 1.0e-12
  init: uniform_before_activation
  scale_residual_init: false
  output_bias: false
  sentence_order: false
  masking: {unit: token, rate: 0.15, most: 77}
tokenizer:
  name: smiles-tokenizer
data:
  blend: molecules.csv  # one molecule in each row; or a folder of pre-masked HDF5 shards
  split: "99,1,0"
  seq_length: 512  # the most tokens in a sample; shorter ones are not padded
train:
  epochs: 2048  # an epoch of pre-masked data is one shard; lower this for raw text
  global_batch_size: 4096
  micro_batch_size: 512
  precision: bf16
optimizer:
  lr: 1.0e-3
  betas: [0.9, 0.999]
  eps: 1.0e-6
  clip: 0  # no gradient clipping
schedule:
  kind: constant
  warmup_steps: 1000
export:
  at_end: true  # to export/ in the run folder
