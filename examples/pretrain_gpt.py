"""torchrun --nproc-per-node N examples/pretrain_gpt.py --config FILE [key=value ...]

Megatron-LM's flags may stand in place of --config.
"""

import sys

from megalm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], family="gpt")
