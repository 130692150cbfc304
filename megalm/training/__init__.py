"""Training. `prepare.py` checks a run, `run.py` is its loop, and `trainer.py` takes one step."""
