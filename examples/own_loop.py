"""torchrun --nproc-per-node 2 examples/own_loop.py examples/configs/gpt-tiny.yaml [key=value]"""

import math
import sys

from torch.nn.utils import get_total_norm

import megalm

config, best = megalm.load_config(sys.argv[1], sys.argv[2:]), math.inf
with megalm.open_run(config) as steps:
    for step in steps:
        step.log(weight_norm=get_total_norm(step.model.parameters()))  # of this rank's part
        if (loss := step.metrics.get("eval_loss")) is None:
            continue
        if loss < best:
            best = loss
            step.save()
        else:  # early stopping
            step.stop()
