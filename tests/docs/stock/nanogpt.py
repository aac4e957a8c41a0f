from contextlib import nullcontext  # noqa: F401

import torch
import torch.distributed as dist
from task import STOP, accumulation, clip, folder, lr, make_model, rows
from torch.nn.parallel import DistributedDataParallel as DDP

master_process = dist.get_rank() == 0
model = make_model()
raw_model = model
groups = [{"params": list(model.parameters()), "weight_decay": 0.1}]
optimizer = torch.optim.AdamW(groups, lr=lr)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
first = 0
if (folder / "checkpoint.pt").exists():
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    first = checkpoint["step"]
model = DDP(model)

for step in range(first, STOP):
    for micro_step in range(accumulation):
        model.require_backward_grad_sync = micro_step == accumulation - 1
        inputs, labels = rows[(step * accumulation + micro_step) * 2 + dist.get_rank() :: 32]
        with torch.autocast("cpu", torch.float16):
            loss = model(inputs, labels)["loss"] / accumulation
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)

if master_process:
    state = optimizer.state_dict()
    torch.save({"model": raw_model.state_dict(), "optimizer": state, "step": STOP}, folder / "checkpoint.pt")
