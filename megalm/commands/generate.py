"""`megalm generate`, which continues a text, or with a BERT fills its masks."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from megalm.commands import arguments, model_flags
from megalm.errors import UserError
from megalm.limits import MOST_LENGTH, MOST_SEED
from megalm.runtime.logs import setup_logging

# All that is imported late in this file imports torch, which is slow.
if TYPE_CHECKING:
    from megalm.inference.model import LoadedModel

_DEFAULT_NEW_TOKENS = 200
_DEFAULT_GUESSES = 5  # for each mask


def add_arguments(parser: ArgumentParser) -> None:
    model_flags.add_model(parser)
    model_flags.add_threshold(parser)
    model_flags.add_precision(parser)
    parser.add_argument(
        "--prompt", type=arguments.text, default="", help="a text to continue, or one with [MASK]s"
    )
    parser.add_argument(
        "--max-tokens",
        type=arguments.number(int, 1, MOST_LENGTH),
        help="the most tokens or bytes to generate; default: a Hugging Face model's own limit, or "
        f"{_DEFAULT_NEW_TOKENS}",
    )
    parser.add_argument(
        "--temperature",
        type=arguments.number(float, 0),
        help="the sampling temperature, where 0 is greedy; default: a Hugging Face model's own, or "
        "0",
    )
    parser.add_argument(
        "--top-k",
        type=arguments.number(int, 1),
        help="sample from only the likeliest so many tokens, or list so many for each mask; "
        f"default for a mask: {_DEFAULT_GUESSES}",
    )
    parser.add_argument(
        "--seed",
        type=arguments.number(int, 0, MOST_SEED),
        default=0,
        help="the seed for sampling; default: 0",
    )


def run(args: Namespace) -> None:
    setup_logging(to_stderr=True)
    path = model_flags.model_path(args)
    from megalm.runtime.coordinator import SINGLE_RANK

    loaded = model_flags.open_from_flags(path, args, SINGLE_RANK)
    if loaded.config.model.causal:
        _print_continuation(loaded, args)
    else:
        _print_filled_masks(loaded, args)


def _print_continuation(loaded: "LoadedModel", args: Namespace) -> None:
    from megalm.inference.generation import Sampling, generate, prompt_ids
    from megalm.inference.generation_config import GenerationSettings

    settings = GenerationSettings(loaded.weights)
    if args.top_k:
        temperature, _ = settings.temperature_and_top_k(args.temperature, args.top_k)
        if not temperature:
            raise UserError("--top-k limits sampling, which needs a --temperature above 0.")
    prompt = prompt_ids(loaded, args.prompt)
    max_new_tokens = args.max_tokens or settings.max_new_tokens(len(prompt)) or _DEFAULT_NEW_TOKENS
    sampling = Sampling(temperature=args.temperature, top_k=args.top_k, seed=args.seed)
    new_ids = generate(loaded, prompt, max_new_tokens, sampling)
    print(loaded.tokenizer.decode([*prompt, *new_ids]))


def _print_filled_masks(loaded: "LoadedModel", args: Namespace) -> None:
    from megalm.inference.fill_mask import fill_masks, format_guesses

    if args.temperature or args.max_tokens:
        raise UserError("This model fills masks, so it takes no --temperature or --max-tokens.")
    filled = fill_masks(loaded, args.prompt, args.top_k or _DEFAULT_GUESSES)
    print(filled.text)
    for number, guesses in enumerate(filled.guesses, 1):
        print(f"  mask {number}: {format_guesses(guesses)}")
