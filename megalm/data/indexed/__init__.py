"""Megatron's `.bin`/`.idx` datasets, and what is known about one."""
