"""The optimizer and the learning-rate schedule.

`optimizer` takes a step's update, and is the file to read first. It works on a `sharding`, which is
either `zero1` or `full_sharding`. It also uses `param_groups`, `muon` with `newton_schulz`, and
`first_update`. The other modules import no torch: `lr_schedule` computes each step's learning rate,
`warmup` adjusts the warmup to a short run, and `anneal` derives the config of a run that decays
from a checkpoint.
"""
