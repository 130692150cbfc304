# A GPT of 125 million parameters, trained on 2.6 billion tokens. Name your text on the command line:
#   torchrun --nproc-per-node 8 examples/pretrain_gpt.py \
#     --config examples/configs/gpt-125m.yaml data.blend=c4_text_document
model:
  family: gpt
  layers: 12
  hidden_size: 768
  heads: 12
tokenizer:
  name: openai-community/gpt2
data:
  blend: corpus.jsonl
  split: "998,1,1"
  seq_length: 2048
train:
  steps: 5000
  global_batch_size: 256
  micro_batch_size: 8
  precision: bf16
optimizer:
  lr: 6.0e-4
  weight_decay: 0.1
schedule:
  kind: cosine
  warmup_steps: 100
