"""The full job, which `common.open_job` takes if this folder is there.

It adds other launchers, failures, signals, masters and the counting of memory."""

from .full import FullJob as Job
