"""All that common.py takes from this folder."""

from . import checkpoints, cut, datasets, failures, models


class Extras:
    Checkpoints = checkpoints.Checkpoints
    build_model = staticmethod(models.build)
    cut = staticmethod(cut.cut)
    fresh_store = staticmethod(failures.fresh_store)
    reported_once = staticmethod(failures.reported_once)
    load_data = staticmethod(datasets.load)
