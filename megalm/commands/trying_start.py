"""The process in which `megalm check` opens `train.init_from` as a new run does.

It reads a config from its input, and prints a refusal or notes, both as JSON.
"""

import json
import sys

from megalm import hub
from megalm.config import RunConfig
from megalm.config.paths import expand_path
from megalm.data.tokenizer_files import load_tokenizer
from megalm.errors import UserError
from megalm.runtime.libraries import import_megatron


def try_start(config: RunConfig) -> list[str]:
    import_megatron()
    from megalm.checkpoint.weights import find_weights, unfetched_weights
    from megalm.training.compatibility import check_weights

    name = str(config.train.init_from)
    path = expand_path(name, "train.init_from")
    unfetched = unfetched_weights(str(path), config.model) if hub.is_hub_name(path) else None
    start = unfetched or find_weights(path, like=config.model)
    tokenizer = load_tokenizer(config.tokenizer.name)
    if config.model.family == "bert":
        tokenizer = tokenizer.for_bert()
    config.check_vocabulary(len(tokenizer))
    check_weights(start, config.resolved(len(tokenizer), start.config.model), tokenizer)
    if unfetched:
        return [f"The config and tokenizer of {name} fit. Its weights are not on this machine yet."]
    if start.lacking:
        return [f"{name} lacks these, which start at random: {', '.join(start.lacking)}."]
    return []


if __name__ == "__main__":
    try:
        print(json.dumps({"notes": try_start(RunConfig.model_validate_json(sys.stdin.read()))}))
    except UserError as error:
        print(json.dumps({"refusal": str(error)}))
