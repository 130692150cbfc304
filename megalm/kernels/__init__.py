"""The kernel sets, as Megatron's layer specs: `te` (Transformer Engine), `torch` and `mixed`."""
