"""Programs written against version 0.1.0 still run, and its public names still import."""

import importlib
from unittest import mock

import pytest
import released
from jobs import NOISY, assert_same, read_run
from ranks import run_main

PUBLIC_NAMES = {
    "common": """
        HERE HAS_SUPPORT OPTIMIZERS PRECISIONS PER_MACHINE_FLAGS MOST_SKIPPED_STEPS LARGEST_IMAGE_SIDE
        number Parser Help make_parser parse support load_function learning_rate convnet cross_entropy
        Generated load_data count_classes seed_all derive_seed Slices Batch each_tensor length score
        write_atomically to_json is_explained choose_device open_job Clock follow_rank Job SUMMARY
        summarize_timings add_missing_momentum peak_memory count_cores
    """,
    "train_ddp": """
        BUCKET_BYTES AllReduceOptimizer main
    """,
    "train_oss": """
        BUCKET_BYTES BUCKETS_IN_FLIGHT PATIENCE SCALAR_STATE Part Bucket ShardedOptimizer main
    """,
    "train_pipeline": """
        Action gpipe one_f_one_b zero_bubble zero_bubble_h2 forward_only SCHEDULES RECOMPUTE DIRECTION plan
        Cost measure partition Pipeline Layout main
    """,
    "train_dgc": """
        BLOCK BLOCKS_AT_ONCE MESSAGE_ENTRIES WARMUP_PHASES PATIENCE Stack select_exact select_sampled
        DGCOptimizer main
    """,
}
OWN_FLAGS = {
    "ddp": [],
    "oss": ["--optimizer", "adamw"],
    "pipeline": ["--balance", "3,4", "--schedule", "zero-bubble", "--recompute", "except-last"],
    "dgc": ["--compress-ratio", 0.05, "--compress-warmup-epochs", 2],
}


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_public_names_stay_importable(module):
    found = importlib.import_module(module)
    assert [name for name in PUBLIC_NAMES[module].split() if not hasattr(found, name)] == []


def run_released(strategy, *flags):
    with mock.patch(f"train_{strategy}.main", getattr(released, f"{strategy}_main")):
        return run_main(strategy, *flags)


@pytest.mark.parametrize("strategy", OWN_FLAGS)
def test_a_released_main_trains_and_resumes_as_the_script_does(ranks, train, tmp_path, strategy):
    flags = [*NOISY, "--clip-grad", 1, "--no-decay-norm", "--threads", 1, *OWN_FLAGS[strategy]]
    out = tmp_path / "released"
    ranks(2)(run_released, strategy, *flags, "--out", out, "--max-steps", 4)
    printed, _ = ranks(2)(run_released, strategy, *flags, "--out", out, "--resume")
    old, new = read_run(out), train(strategy, 2, "current", *flags)
    assert "at step 4" in printed
    assert_same(old.weights, new.weights)
    assert [line["loss"] for line in old.steps] == [line["loss"] for line in new.steps]
    for key in "validation", "notes", "bytes_sent_per_step", "balance", "ended_in_warmup":
        assert old.result.get(key) == new.result.get(key), key
