"""A run's folder, where the run begins, and loading and saving its checkpoints."""
