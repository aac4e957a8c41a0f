"""Programs written against version 0.1.0 still run, and its public names still import."""

import importlib
from unittest import mock

import pytest
import released
from jobs import NOISY, assert_same, read_run
from ranks import run_main

import common
from train_ddp import AllReduceOptimizer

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
JOB_NAMES = """
    strategy args argv device rank world_size local_rank control cleanup step skipped signal stopping
    loss_scale steps_at_scale history notes saved_layout pending board checkpoints loss_fn optimizer_class
    optimizer_options train validation classes samples held_out steps_per_epoch last_step out parameters
    weight_bytes shapes model optimizer engine clock predict stages layout replicas replica stage environment
    elapsed timings timeline scores scored_at shown peak_memory slice_size lr sums say everyone share gather
    require_same prepare open_data holds_a_run build_model build_layers build sample param_groups start load
    batches split autocast loss scaled_loss end_step record log averaged_buffers weights save_weights
    epoch_mean validate finish
"""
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


def read_and_write_the_jobs_names(flags):
    with common.open_job("mine", common.make_parser("mine", "")[0], list(map(str, flags))) as job:
        model = job.build_model()
        job.start(model, AllReduceOptimizer(model.parameters(), job.optimizer_class, lr=0.1))
        job.loss_fn = lambda outputs, targets: 0 * outputs.sum() + 7
        job.last_step = 2
        losses = []
        for batch in job.batches():
            losses.append(job.scaled_loss(model, batch).item())
            job.end_step()
        job.finish()
        return [name for name in [*JOB_NAMES.split(), "unknown"] if not hasattr(job, name)], losses


def test_the_jobs_names_can_be_read_and_written(ranks, tmp_path):
    assert ranks(1)(read_and_write_the_jobs_names, [*NOISY, "--out", tmp_path]) == [(["unknown"], [7, 7])]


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
    assert old.result["validation"] == pytest.approx(new.result["validation"], rel=1e-7)  # summed in pieces
    for key in "notes", "bytes_sent_per_step", "balance", "ended_in_warmup":
        assert old.result.get(key) == new.result.get(key), key
