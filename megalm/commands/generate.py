"""`megalm generate`."""

from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.errors import UserError
from megalm.runtime.libraries import import_megatron
from megalm.runtime.logs import print_log


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_run(parser)
    add, number = parser.add_argument, arguments.number
    add("--prompt", type=arguments.text, default="", help="the start of a document")
    add("--max-tokens", type=number(int, 1), default=200, help="for BLT, bytes; default: 200")
    add("--temperature", type=number(float, 0), default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=number(int, 1), help="sample from only this many of the likeliest tokens")
    add("--seed", type=number(int, 0), default=0)


def run(args: Namespace) -> None:
    if args.top_k and not args.temperature:
        raise UserError("--top-k limits sampling, which needs a --temperature above 0.")
    print_log(to_stderr=True)
    import_megatron()
    from megalm.inference.generation import Sampling, generate, prompt_ids
    from megalm.inference.model import load_model

    loaded = load_model(args.model, args.entropy_model)
    prompt = prompt_ids(loaded, args.prompt)
    new = generate(
        loaded, prompt, args.max_tokens, Sampling(args.temperature, args.top_k, args.seed)
    )
    print(loaded.tokenizer.decode([*prompt, *new]))
