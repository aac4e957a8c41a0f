"""Step times on other links and at other sizes, from one measured run and the traffic formulas.

Each rank keeps its share of the batch. Latency and stragglers are left out.
"""

from typing import Any

from fourways.plan.traffic import all_reduce, sparse_exchange

# As measured for ResNet-18. The rest of a step, which is the optimizer, loading and the wait for
# the first bucket, can hide no traffic.
FORWARD, BACKWARD = 0.25, 0.55
EFFICIENCY = 0.95  # of a link: headers, acknowledgements and the pauses between messages


def step_seconds(result: dict[str, Any], ranks: float, bits_per_second: float) -> float:
    """`result` is of a run on several ranks whose link was no bottleneck."""
    args, measured, compute = result["args"], result["world_size"], result["step_seconds"]
    rate, weights, count = EFFICIENCY * bits_per_second / 8, result["weight_bytes"], args["micro_batches"]

    # Only the last micro-batch's backward hides gradients.
    forward, backward = FORWARD * compute / count, BACKWARD * compute / count
    dense = all_reduce(weights, ranks) / rate
    if result["strategy"] == "ddp":
        return compute + max(0, dense - backward)
    if result["strategy"] == "oss":
        return compute + max(0, dense / 2 - backward) + dense / 2
    if result["strategy"] == "dgc":
        rule = args["compress_ratio"], args["half_values"]
        small = max(
            0, result["bytes_sent_per_step"] - sparse_exchange(weights, measured, *rule)
        )  # sent whole
        sent = sparse_exchange(weights, ranks, *rule) + all_reduce(small / all_reduce(1, measured), ranks)
        return compute + min(dense, sent / rate)

    # More ranks run replicas of the measured pipeline, and then average each stage's gradients.
    stages = len(result["balance"])
    averaging = all_reduce(weights / stages, max(1, ranks / stages)) / rate
    activations = max(0, result["bytes_sent_per_step"] - all_reduce(weights / stages, measured / stages))
    hop = activations * stages / max(1, 2 * (stages - 1)) / count / rate  # one message
    if args["schedule"] == "gpipe":
        waits = (count - 1) * (max(0, hop - forward) + max(0, hop - backward))
    else:  # a stage runs as many micro-batches as it holds, then waits for the first one's round trip
        held = 2 * stages - 1 if args["schedule"] == "zero-bubble-h2" else stages
        waits = 2 * hop * (stages - 1) * (count - 1) / held
    return compute + 2 * hop * (stages - 1) + waits + averaging
