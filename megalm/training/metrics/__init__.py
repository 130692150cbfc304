"""What a run reports: metrics, their sinks, and profiles."""
