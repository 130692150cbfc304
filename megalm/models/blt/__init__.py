"""The Byte Latent Transformer: local stacks over bytes, around a global stack over patches."""
