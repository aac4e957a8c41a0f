"""The command behind run_all.sh. It writes a plan, or a report on new runs or on earlier ones."""

import signal
import sys

from fourways.compare import launcher, report, rows
from fourways.compare.job import sort_flags
from fourways.compare.options import Options, make_parser, resolve
from fourways.errors import UserError, exit_on_mistake
from fourways.files import mark_as_output, require_free
from fourways.plan import advice
from fourways.plan.settings import Cluster

INTERRUPTED = 130  # the exit status that a shell gives after a Ctrl-C


def main(argv: list[str] | None = None) -> None:
    interrupt_on_signals()
    try:
        with exit_on_mistake():
            parser = make_parser()
            args, script_flags = parser.parse_known_args(argv)
            options = resolve(parser, args)
            if options.plan:
                plan(options, script_flags)
            else:
                compare(options, script_flags)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def interrupt_on_signals() -> None:
    """Turn each request to stop into a KeyboardInterrupt, on which the launcher stops the run in progress."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it must stay ignored
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def compare(options: Options, script_flags: list[str]) -> None:
    """Write the report, and exit with an error if a run failed or was worse than the baseline's."""
    require_free(options.out, ["report.md", "step.png"] if options.report else ["*"])
    baseline = rows.read([options.baseline]) if options.baseline else []
    if options.report:
        if script_flags:
            raise UserError(f"--report trains nothing, so leave out {script_flags[0]}")
        compared = rows.read(options.report)
    else:
        has_failed = launcher.run_all(options, script_flags, baseline)
        if options.address and options.address.node_rank > 0:
            print("\nmachine 0 has the report")
            sys.exit(int(has_failed))
        compared = rows.read([options.out])
    mark_as_output(options.out)
    all_is_well = report.write(compared, baseline, options.out, options.memory)
    if not all_is_well:
        sys.exit(1)


def plan(options: Options, script_flags: list[str]) -> None:
    require_free(options.out, ["plan.json", "plan.md"])
    has_link = options.links != ["none"]
    has_several_machines = options.machines > 1
    if len(options.links) > 1 or has_link != has_several_machines:
        raise UserError("--plan takes --nnodes together with one --link, the rate between the machines")
    shared, own = sort_flags(script_flags)
    for strategy, own_flags in own.items():
        if own_flags and strategy not in options.strategies:
            raise UserError(f"{own_flags[0]} is for {strategy}, which --only leaves out")
    cluster = Cluster(
        ranks=options.ranks,
        machines=options.machines,
        memory=options.memory,
        bits_per_second=rows.bits_per_second(options.links[0]),
        tflops=options.tflops,
    )
    flags = {strategy: shared + own[strategy] for strategy in options.strategies}
    advice.write(flags, cluster, options.out)
