"""Bad flags are named, and good ones are documented and reach the script."""

import json
import re

import pytest
from jobs import ROOT, STORED, STRATEGIES, TINY, USER, Forked, Torchrun
from ranks import refusal

import common
from fourways import scripts
from fourways.compare import runs
from fourways.flags import parse

OWN_FLAGS = {
    "ddp": "--stock",
    "oss": "",
    "pipeline": "--schedule --balance --recompute --stages --deferred-batch-norm",
    "dgc": "--compress-ratio --compress-warmup-epochs --dense-below --selection --sample-ratio "
    "--value-bits --half-values --residual-decay --momentum-masking",
}


def test_run_all_gives_each_script_its_own_flags():
    own = {
        "ddp": "--stock",
        "oss": "",
        "pipeline": "--schedule=gpipe --balance=3,4 --recompute=always --stages=2 --deferred-batch-norm",
        "dgc": "--compress-ratio=0.5 --compress-warmup-epochs=0 --selection=sampled --sample-ratio=0.5 "
        "--half-values --no-momentum-masking",
    }
    shared, found = runs.sort_flags(["--lr", "0.5", *" ".join(own.values()).split()])
    assert shared == ["--lr", "0.5"]
    assert {name: set(flags) for name, flags in found.items()} == {
        name: set(flags.split()) for name, flags in own.items()
    }


def test_equal_values_stay_with_their_flags():
    shared, found = runs.sort_flags(["--epochs", "2", "--stages", "2", "--lr", "2", "--dense-below", "2"])
    assert shared == ["--epochs", "2", "--lr", "2"]
    assert (found["pipeline"], found["dgc"]) == (["--stages", "2"], ["--dense-below", "2"])


@pytest.mark.parametrize("words", [["30,60"], ["30", "60"], ["30, 60"], ["[30,", "60]"], ["30 60"]])
def test_milestones_as_people_type_them(words):
    args = parse(common.make_parser("", "")[0], ["--lr-milestones", *words, "--lr-schedule", "step"])
    assert args.lr_milestones == [30, 60]


def test_without_tensorboard_the_error_is_one_line(tmp_path):
    program = f"import sys, train_ddp\nsys.modules['tensorboard'] = None\ntrain_ddp.main({[*map(str, TINY)]}"
    (tmp_path / "run.py").write_text(program + " + ['--tensorboard'])")
    code, output = Forked(tmp_path, "run.py").wait()
    assert code and re.search("^error: .*tensorboard", output, re.M) and "Traceback" not in output, output


@pytest.mark.parametrize(("strategy", "flags", "reason"), [
    ("ddp", ["--batch-size", 0], "--batch-size"),
    ("ddp", ["--lr", "nan"], "--lr"),
    ("ddp", ["--batch-size", 500], "exceeds the 96 training samples"),
    ("ddp", ["--batch-size", 1], "cannot feed 2 ranks"),
    ("ddp", ["--image-size", 100000], "at most 4096"),
    ("ddp", ["--dataset-size", 10**12], "at most 100000000"),
    ("ddp", ["--num-classes", 10**9], "at most 1000000"),
    ("ddp", ["--timeout", 1e30], "--timeout"),
    ("ddp", ["--threads", 10**9], "--threads"),
    ("ddp", ["--lr-schedule", "step", "--lr-milestones", "30", "x"], "--lr-milestones"),
    ("ddp", ["--model", "resnet19"], "resnet18"),
    ("ddp", ["--model", "amoebanet-d:4,16"], "L of 3"),
    ("ddp", ["--model", "gone.py:make"], "no such file"),
    ("ddp", ["--model", f"{USER}:gone"], "no function called 'gone'"),
    ("ddp", ["--dataset", "imagenet"], "--dataset imagenet is unknown"),
    ("ddp", ["--optimizer", "adam", "--nesterov"], "--nesterov"),
    ("ddp", ["--data-dir", "photos"], "synthetic reads no --data-dir"),
    ("ddp", ["--dataset", "manual"], "--image-size resizes"),
    ("dgc", ["--sample-ratio", 0.1], "needs --selection sampled"),
    ("ddp", ["--steps", 5], "--epochs and --steps"),
    ("ddp", ["--warmup-steps", 5, "--warmup-epochs", 1], "--warmup-epochs and --warmup-steps"),
    ("ddp", ["--beta2", 0.9], "--beta2 needs"),
    ("ddp", ["--min-lr", 1], "--min-lr is above"),
    ("ddp", ["--min-lr", 0.001, "--lr-schedule", "step"], "--min-lr needs"),
    ("ddp", ["--evaluate"], "--init-from"),
    ("ddp", ["--schedule", "gpipe"], "unrecognized"),
    ("dgc", ["--optimizer", "rmsprop"], "SGD, Adam and AdamW only"),
    ("pipeline", ["--balance", "1,2"], "add up to 13"),
    ("pipeline", ["--stages", 3], "must divide 2"),
])  # fmt: skip
def test_bad_flags_are_named_and_leave_nothing(ranks, tmp_path, strategy, flags, reason):
    for why in ranks(2)(refusal, strategy, *TINY, *flags, "--out", tmp_path / "run"):
        assert reason in why and "\n" not in why
    assert not (tmp_path / "run").exists()


def test_a_bad_flag_is_reported_once(tmp_path):
    for flags in ["--batch-size", "many"], ["--model", "resnet19"]:
        code, output = Torchrun(tmp_path, 3, "ddp", *flags).wait()
        assert code and len(re.findall(f"^error: .*{flags[0]}", output, re.M)) == 1, output
        assert "common.py" not in output


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_torchrun_takes_no_flag_for_its_own(strategy, capsys):
    from torch.distributed.run import parse_args

    with pytest.raises(SystemExit):
        __import__(f"train_{strategy}").main(["--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M)
    assert parse_args(["--nproc_per_node=2", "script.py", *flags]).training_script_args == flags
    shared = re.findall(r"^  (--[\w-]+)", common.make_parser("", "")[0].format_help(), re.M)
    assert set(flags) - set(shared) == set(OWN_FLAGS[strategy].split())


def test_the_manual_names_only_flags_that_exist():
    parsers = [runs.make_parser(), *(scripts.load(name).make_parser() for name in STRATEGIES)]
    known = set(re.findall(r"--[\w-]+", " ".join(parser.format_usage() for parser in parsers)))
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    named = {flag for page in pages for flag in re.findall(r"`(--[\w-]+)", page.read_text())}
    assert named - known == {"--help", "--standalone", "--max-restarts"}  # the last two are torchrun's


def test_flags_keep_their_released_defaults():
    for strategy, defaults in json.loads((STORED / "91d1286" / "flags.json").read_text()).items():
        args = scripts.load(strategy).make_parser().parse_args([])
        now = {"--" + key.replace("_", "-"): value for key, value in vars(args).items()}
        for changed in (
            "--no-overlap-forward",
            "--compress-ratio",
            "--no-momentum-masking",
            "--half-values",  # which now sets --value-bits
        ):  # see CHANGELOG.md
            defaults.pop(changed, None)
        assert {flag: now[flag] for flag in defaults} == defaults
