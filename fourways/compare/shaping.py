"""Ranks behind slow links, each in a network namespace of its own. link.sh makes those."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

LINK = ["bash", str(Path(__file__).with_name("link.sh"))]


def torchrun(ranks: int, link: str, program: list[str]) -> list[str]:
    """The command that runs a Python program on `ranks` ranks, each behind `link`."""
    start = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    if link == "none":
        return [*start, "--standalone", *program]
    on_hosts = ["--master-addr=10.77.0.1", "--master-port=29500", "--no-python", *LINK, "host"]
    return [*LINK, "hub", link, *start, *on_hosts, sys.executable, "-u", *program]


def link_problem() -> str | None:
    done = subprocess.run([*LINK, "probe"], capture_output=True, text=True)
    if not done.returncode:
        return None
    return (
        "--link needs Linux with ip and tc (install iproute2), unshare and nsenter (util-linux), and "
        f"unprivileged user namespaces allowed: {' '.join(done.stderr.split())}"
    )


def link(text: str) -> str:
    """A rate as tc spells it, from 1g, 100Mbps, 1 Gbit/s and the like."""
    if text.lower() == "none":
        return "none"
    rate = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg])(bits?|be?)?(ps|/s|/sec)?", text.lower())
    if not (rate and float(rate[1])):
        raise argparse.ArgumentTypeError(f"{text!r} is not none or a rate like 100mbit or 1gbit")
    if re.search(r"B(ps|/s|/sec)?$", text):
        raise argparse.ArgumentTypeError(f"{text!r} may mean bytes: give bits, as 100mbit or 1gbit")
    return f"{rate[1]}{rate[2]}bit"
