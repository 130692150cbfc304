"""A new run from the weights of `train.init_from`."""
