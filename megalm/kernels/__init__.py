"""The two kernel sets, as Megatron's layer specs: `te` (Transformer Engine) and `torch`."""
