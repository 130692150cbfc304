"""`megalm demo`: from text to filled masks, with no download and no GPU."""

from collections.abc import Sequence
from pathlib import Path

from megalm import api
from megalm.errors import UserError
from megalm.runtime import launch

_CONFIG = Path(__file__).with_name("demo.yaml")
_PROMPTS = (
    "If the object is not found, an exception is [MASK].",
    "This method should [MASK] the value of the attribute.",
    "The name can [MASK] used in the local namespace.",
    "Return true if all [MASK] in the string are digits.",
    "Changed in [MASK] 3.8.",
)


def run_demo(overrides: Sequence[str]) -> None:
    config = api.load_config(_CONFIG, overrides)
    run = api.train(config)
    if launch.rank() != 0:
        return
    model = api.load(run)
    tokenizer = model.tokenizer
    mask = tokenizer.require("mask", "the demo")
    print("\nThe model's three best guesses for each mask:")
    prompts = [prompt.replace("[MASK]", tokenizer.pieces[mask]) for prompt in _PROMPTS]
    for prompt, ids in zip(prompts, tokenizer.encode(prompts, add_special=True), strict=True):
        if mask not in ids:
            raise UserError(f"The tokenizer {tokenizer.name} splits its own mask token.")
        best = model.logits([ids])[0, ids.index(mask)].softmax(dim=0).topk(3)
        guesses = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        listed = ", ".join(f"{tokenizer.pieces[token]} ({chance:.0%})" for token, chance in guesses)
        print(f"  {prompt}\n    -> {listed}")
