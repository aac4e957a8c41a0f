"""All that common.py takes from this folder."""

from . import (
    checkpoints,
    cut,
    datasets,
    denominator,
    failures,
    masters,
    memory,
    models,
    neighbours,
    pretrained,
    samples,
    slicing,
)


class Extras:
    Checkpoints = checkpoints.Checkpoints
    Collate = samples.Collate
    Masters = masters.Masters
    Tensors = memory.Tensors
    Watch = failures.Watch
    Denominator = denominator.Denominator
    neighbours_first = staticmethod(neighbours.neighbours_first)
    row_checker = staticmethod(slicing.row_checker)
    build_model = staticmethod(models.for_data)
    export = staticmethod(pretrained.export)
    cut = staticmethod(cut.cut)
    fresh_store = staticmethod(failures.fresh_store)
    load_data = staticmethod(datasets.load)
