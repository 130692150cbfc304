"""Patches of bytes: the rules that cut them, and how they are stored beside the bytes."""
