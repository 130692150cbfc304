"""The process that a run lives in: its libraries, device, process groups, seeds and log."""
