"""What follows from a config by arithmetic alone."""
