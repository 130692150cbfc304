"""`megalm demo`: from text to filled masks, with no download and no GPU."""

import json
from collections.abc import Sequence
from pathlib import Path

from megalm import api
from megalm.errors import UserError
from megalm.runtime import launch

_CONFIG = Path(__file__).with_name("demo.yaml")
_PROMPTS = (
    "If the object is not found, an exception is [MASK].",
    "Return a copy [MASK] the string.",
    "The name can [MASK] used in the local namespace.",
    "Changed in [MASK] 3.8.",
)


def run_demo(overrides: Sequence[str]) -> None:
    config = api.load_config(_CONFIG, overrides)
    run = api.train(config)
    if launch.rank() != 0:
        return
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    losses = [line["loss"] for line in lines if line.get("loss")]
    first, last = losses[0], losses[-1]
    print(f"\nThe loss went from {first:.2f} to {last:.2f} ({last / first - 1:+.0%}).")
    model = api.load(run)
    tokenizer = model.tokenizer
    mask = tokenizer.require("mask", "the demo")
    print("The model's three best guesses for each mask:")
    prompts = [prompt.replace("[MASK]", tokenizer.pieces[mask]) for prompt in _PROMPTS]
    for prompt, ids in zip(prompts, tokenizer.encode(prompts, add_special=True), strict=True):
        if mask not in ids:
            raise UserError(f"The tokenizer {tokenizer.name} splits its own mask token.")
        best = model.logits([ids])[0, ids.index(mask)].softmax(dim=0).topk(3)
        guesses = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        listed = ", ".join(f"{tokenizer.pieces[token]} ({chance:.0%})" for token, chance in guesses)
        print(f"  {prompt}\n    -> {listed}")
