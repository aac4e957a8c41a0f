"""What the scripts can do without: each folder here has one job, and imports only those above it.

    data/          named data sets, folders, text, collation
    cut/           any model into layers: traced, or at its blocks
    models/        the built-in and the pretrained models, and their losses
    checkpoints/   finding, restoring and saving runs; starting weights
    job/           the full job: launchers, failures, signals, masters, memory
    plan/          run_all.sh --plan
    compare/       run_all.sh

The files beside this one serve all of them.
"""

from . import released
