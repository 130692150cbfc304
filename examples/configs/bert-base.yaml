# BERT-base with pre-norm layers and the sentence-order head. Name your text on the command line:
#   torchrun --nproc-per-node 8 examples/pretrain_bert.py \
#     --config examples/configs/bert-base.yaml 'data.blend=[2, wiki.jsonl, 1, news.jsonl]'
model:
  family: bert
  layers: 12
  hidden_size: 768
  heads: 12
  sentence_order: true
  short_rows: 0.1  # a tenth of the samples are shorter, like those of fine-tuning
  masking: {unit: ngram}
tokenizer:
  name: google-bert/bert-base-cased
data:
  blend: corpus.jsonl
  split: "990,5,5"
  split_order: random
  seq_length: 512
train:
  steps: 100000
  global_batch_size: 1024
  micro_batch_size: 32
  precision: bf16
optimizer:
  lr: 4.0e-4
  betas: [0.9, 0.98]
schedule:
  kind: linear
  warmup_steps: 2000
  final_ratio: 0.0
checkpoint:
  every: 2000
eval:
  every: 2000
