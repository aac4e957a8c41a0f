"""Each of torch's own losses with its options, on outputs of the shape (rows, 6) and fitting targets."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

WEIGHT = torch.linspace(0.2, 3, 6, dtype=torch.float64)


def targets_for(kind, rows):
    if kind == "labels":
        return torch.randint(6, (rows,)).index_fill(0, torch.tensor([0, 1, 2, rows - 1]), 2)
    if kind == "padded":
        return targets_for("labels", rows).index_fill(0, torch.tensor([0, 1, 2, 5]), -100)
    values = torch.randn(rows, 6, dtype=torch.float64)
    kinds = {"values": values, "shares": values.softmax(1), "bits": (values > 0).double()}
    return (kinds | {"signs": values.sign(), "lists": values.argsort(1) - 1})[kind]


def on_positive_targets(loss):
    """The rows differ in how many terms they have, so that a wrong count shows."""
    return lambda outputs, targets: loss(outputs[targets > 0], targets[targets > 0])


def ctc(outputs, targets):
    frames = outputs.view(-1, 2, 3).log_softmax(2).transpose(0, 1)
    lengths = 1 + (targets > 2).long()
    return F.ctc_loss(
        frames, torch.tensor([1, 2]).expand(len(targets), 2), torch.full_like(lengths, 2), lengths
    )


LOSSES = {
    "cross-entropy": (nn.CrossEntropyLoss(), "padded"),
    "weights": (nn.CrossEntropyLoss(WEIGHT), "padded"),
    "weights, by position": (lambda o, t: F.cross_entropy(o, t, WEIGHT), "labels"),
    "smoothing": (nn.CrossEntropyLoss(WEIGHT, ignore_index=2, label_smoothing=0.2), "labels"),
    "ignoring 0": (nn.CrossEntropyLoss(ignore_index=0), "labels"),
    "probabilities": (nn.CrossEntropyLoss(WEIGHT), "shares"),
    "nll": (lambda o, t: F.nll_loss(o.log_softmax(1), t, WEIGHT, ignore_index=2), "labels"),
    "after another mean": (lambda o, t: (F.mse_loss(o, o), F.cross_entropy(o, t))[1], "padded"),
    "weighted mse": (lambda o, t: F.mse_loss(o, t, weight=t.abs()), "values"),
    "weighted l1": (lambda o, t: F.l1_loss(o, t, weight=t.abs()), "values"),
    "weighted huber": (lambda o, t: F.huber_loss(o, t, weight=t.abs()), "values"),
    "bce": (lambda o, t: nn.BCELoss(WEIGHT)(o.sigmoid(), t), "bits"),
    "bce from logits": (nn.BCEWithLogitsLoss(WEIGHT, pos_weight=WEIGHT), "bits"),
    "kl": (lambda o, t: F.kl_div(o[t[:, 0] > 0.1], t[t[:, 0] > 0.1], reduction="batchmean"), "shares"),
    "gaussian": (lambda o, t: nn.GaussianNLLLoss(full=True)(o, t, o.exp()), "values"),
    "multi-margin": (nn.MultiMarginLoss(weight=WEIGHT), "labels"),
    "multi-label margin": (nn.MultiLabelMarginLoss(), "lists"),
    "multi-label soft margin": (nn.MultiLabelSoftMarginLoss(WEIGHT), "bits"),
    "cosine": (lambda o, t: nn.CosineEmbeddingLoss()(o, t, t[:, 0]), "signs"),
    "ranking": (lambda o, t: nn.MarginRankingLoss(0.5)(o, -o, t), "signs"),
    "triplet": (lambda o, t: nn.TripletMarginLoss()(o, t, -t), "values"),
    "triplet by distance": (lambda o, t: nn.TripletMarginWithDistanceLoss()(o, t, -t), "values"),
    "ctc": (ctc, "labels"),
    **{
        kind.__name__: (on_positive_targets(kind()), "signs")
        for kind in (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)
        + (nn.SoftMarginLoss, nn.HingeEmbeddingLoss)
    },
}
if hasattr(F, "linear_cross_entropy"):
    head = functools.partial(F.linear_cross_entropy, weight=WEIGHT)
    LOSSES["linear"] = (lambda o, t: head(o, WEIGHT.diag(), t), "padded")
