"""What lets a run go on: its folder, its saves and copies, and the checks on resuming."""
