"""Several machines on one, as network namespaces."""

import os
import subprocess

import pytest
from jobs import FORK_WORKERS, ROOT, torchrun_command

from fourways.compare import shaping

needs_links = pytest.mark.skipif(shaping.link_problem() is not None, reason="no network namespaces")


class Cluster:
    """Machines in network namespaces, each with a folder of its own."""

    def __init__(self, folder):
        self.folder, self.jobs = folder, []
        self.link = "1gbit"  # of the machines that start from now on
        self.hub = subprocess.Popen(
            [*shaping.LINK, "hub", "1gbit", "sh", "-c", "echo; exec sleep 170"], stdout=subprocess.PIPE
        )
        self.hub.stdout.readline()

    def start(self, machine, *flags, nodes="2", restarts=0):
        meet = [f"--nnodes={nodes}", f"--max-restarts={restarts}", "--rdzv-backend=c10d", "--rdzv-id=job"]
        meet += ["--rdzv-endpoint=10.77.0.2:29400", f"--local-addr=10.77.0.{machine + 2}"]
        meet += [f"--rdzv-conf=is_host={int(machine == 0)},last_call_timeout=3,keep_alive_interval=1"]
        meet += FORK_WORKERS
        return self.run_on(machine, torchrun_command(1, "oss", *flags, launcher=meet))

    def run_on(self, machine, command):
        home = self.folder / f"machine-{machine}"
        home.mkdir(exist_ok=True)
        enter = ["nsenter", "-t", str(self.hub.pid), "-U", "-n", "-m"]
        enter += ["--preserve-credentials", f"--wd={home}"]
        command = [*enter, *shaping.LINK, "host", "env", "-u", "RANK", *command]
        environment = {
            "RANK": str(machine),
            "FOURWAYS_HUB": str(self.hub.pid),
            "FOURWAYS_LINK": self.link,
            "PYTHONPATH": str(ROOT),
        }
        self.jobs.append(
            subprocess.Popen(
                command,
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return self.jobs[-1]

    def run(self, *flags):
        jobs = [self.start(machine, *flags) for machine in (0, 1)]
        outputs = [job.communicate(timeout=90)[0] for job in jobs]
        return [job.returncode for job in jobs], outputs
