"""`run_all.sh`: train one job under each strategy and link, and report which to use.

runs       is the command, and `options` has its flags
job        chooses the job, and gives each script its flags
launcher   trains the job under each strategy, and `shaping` slows the links
machines   keeps several machines in step
rows       reads the runs' folders
report     writes the table, with the `verdict`, the `picture` and the `baseline`'s regressions
"""

from fourways.compare.runs import main
