"""Ranks behind slow links, each in a network namespace of its own. link.sh makes those."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

LINK = ["bash", str(Path(__file__).with_name("link.sh"))]
RATE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<prefix>[kmg])(bits?|be?)?(ps|/s|/sec)?")
IN_BYTES = re.compile(r"B(ps|/s|/sec)?$")  # a capital B, as in 100MB/s


def torchrun(ranks: int, link: str, program: list[str]) -> list[str]:
    """The command that runs a Python program on `ranks` ranks, each behind `link`."""
    start = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    if link == "none":
        return [*start, "--standalone", *program]
    # torchrun runs in the hub's namespace, and starts each rank through link.sh in a namespace of its own.
    on_hosts = ["--master-addr=10.77.0.1", "--master-port=29500", "--no-python", *LINK, "host"]
    return [*LINK, "hub", link, *start, *on_hosts, sys.executable, "-u", *program]


def link_problem() -> str | None:
    """Why this machine cannot shape links, or None if it can."""
    probe = subprocess.run([*LINK, "probe"], capture_output=True, text=True)
    if probe.returncode == 0:
        return None
    complaint = " ".join(probe.stderr.split())
    return (
        "--link needs Linux with ip and tc (install iproute2), unshare and nsenter (util-linux), and "
        f"unprivileged user namespaces allowed: {complaint}"
    )


def link(text: str) -> str:
    """Spell a rate such as 1g, 100Mbps or 1 Gbit/s as tc does."""
    if text.lower() == "none":
        return "none"
    rate = RATE.fullmatch(text.lower())
    if rate is None or float(rate["number"]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not none or a rate like 100mbit or 1gbit")
    if IN_BYTES.search(text):
        raise argparse.ArgumentTypeError(f"{text!r} may mean bytes: give bits, as 100mbit or 1gbit")
    return f"{rate['number']}{rate['prefix']}bit"
