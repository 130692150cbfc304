"""Other trainers' configs, in our keys."""
