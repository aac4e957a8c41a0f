"""A run's folder, where the run begins, and loading and saving its checkpoints.

`origin.find_origin` reads what a run starts from, and `loading.load` puts that into the model and the
optimizer. `checkpoints.Checkpoints` saves. Only `upgrade` knows the files of earlier releases.
"""
