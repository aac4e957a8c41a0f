"""The parts that `common.Job` is made of, and the tools behind run_all.sh.

Each folder imports only the files beside this one, and the folders above it in this list:

    data/          data sets, and each rank's slice of a batch
    cut/           any model into layers: traced, or at its blocks
    models/        the built-in and the pretrained models, and the loss
    job/           launching, failures, signals, the optimizer's settings, timing and the log
    checkpoints/   a run's folder; saving, resuming and starting weights
    plan/          run_all.sh --plan
    compare/       run_all.sh

When it is installed, this package holds common.py and the four scripts too.
"""
