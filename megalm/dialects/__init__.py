"""Configs as people have them: other trainers' dialects, and files that were pasted."""
