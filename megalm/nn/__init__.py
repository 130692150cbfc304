"""What models are built from: batches, transformer layers, a stack, a head and the loss."""
