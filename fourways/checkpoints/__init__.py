"""A run's folder and its checkpoints: find the newest on any machine, restore it at any shape, save the next.

Starting weights are here too."""
