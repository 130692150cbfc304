"""GPT: a causal stack that predicts each next token."""
