# GPT-125M on 2.5 billion tokens of C4, by MosaicML's mosaic_gpt recipe.
#   megalm preprocess --input my-copy-c4/train --output-prefix c4 --tokenizer-model gpt2 --max-tokens 3B
#   torchrun --nproc-per-node 8 examples/pretrain_gpt.py --config examples/configs/gpt-c4.yaml
model:
  family: gpt
  layers: 12
  hidden_size: 768
  heads: 12
  vocab_size: 50257
  rows:
    training: blocks  # samples do not overlap, so each has 2,047 targets
    held_out: documents  # one per sample, so this loss is not comparable with the training loss
    append_end: false
    score_end: false
tokenizer:
  name: openai-community/gpt2
data:
  blend: c4_text_document
  validation: my-copy-c4/val  # MDS shards, or any raw text
  split: "100,0,0"
  seq_length: 2048
train:
  steps: 4800
  global_batch_size: 256
  micro_batch_size: 16
  precision: bf16
optimizer:
  lr: 6.0e-4
  weight_decay: 0.0
  decay_all: true  # this key and the next matter only if weight_decay is above 0
  decay_ignores_peak: true
schedule:
  warmup_steps: 100
  final_ratio: 0.1
checkpoint:
  every: 1000
eval:
  every: 500
  batches: null  # scores all of the validation data
