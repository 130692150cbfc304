"""What ends a job early: loss spikes, signals and time limits."""
