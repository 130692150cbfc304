"""Chat templates of several forms, a small tokenizer for them, and conversations to render."""

import json
import random

import tokenizers

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# It has a start token and no header, trims the contents, and refuses roles out of order.
INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% if m.role == 'user' %}{{ '[INST] ' + m.content | trim + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
TAGGED = (
    "{{ bos_token }}{% for m in messages %}{{ '<h>' + m.role + '</h>\n\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
# It drops the reasoning of earlier answers, and gives the last one an empty block if it has none.
REWRITING = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% set text = m.content or '' %}"
    "{% if m.role == 'assistant' and not loop.last %}{{ text.split('</think>')[-1] }}"
    "{% elif m.role == 'assistant' and '</think>' not in text %}{{ '<think></think>' + text }}"
    "{% else %}{{ text }}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}{{ eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TEXT_END, TURN_END = "<|endoftext|>", "<|im_end|>"
WORDS = ["rain", "falls", "on", "the", "old", "road", "så", "här", "långt", "norrut", "雨"]


def write_chat_tokenizer(folder, template):
    """Write a byte-level BPE that puts `<s>` before a text, and whose EOS ends a turn."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=[TEXT_END, "<s>", "<|im_start|>", TURN_END, "<h>", "</h>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), *WORDS, "user", "assistant", "INST"], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"bos_token": "<s>", "eos_token": TURN_END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def chat(*contents):
    """Return the messages of a user and an assistant who take turns."""
    roles = "user", "assistant"
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(contents)]


def random_chats(count, seed=0):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    return [chat(*(text() for _ in range(2 * rng.randint(1, 3)))) for _ in range(count)]


def write_records(file, records):
    """Write JSONL, in which a list is a record's messages."""
    objects = ({"messages": item} if isinstance(item, list) else item for item in records)
    file.write_text("".join(json.dumps(item) + "\n" for item in objects))
    return file
