"""An ordinary loop with torch's DistributedDataParallel. docs/porting.md ports it to each strategy.

torchrun --nproc_per_node=2 examples/torch_ddp.py 3      trains, or resumes, up to epoch 3
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

device = torch.device("cpu")
if torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    device = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(device))

torch.manual_seed(0)
features = torch.randn(480, 20)
data = TensorDataset(features, features[:, :3].argmax(1))
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 3))

loader = DataLoader(data, 48 // dist.get_world_size(), sampler=DistributedSampler(data))
model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device.type)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 15, 0.5)

path = "checkpoint.pt"
if os.path.exists(path):
    saved = torch.load(path, "cpu", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    scaler.load_state_dict(saved["scale"])

for epoch in range(scheduler.last_epoch // len(loader), int(sys.argv[1])):
    loader.sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = cross_entropy(model(inputs.to(device)), targets.to(device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    saved["scheduler"] = scheduler.state_dict()
    saved["scale"] = scaler.state_dict()
    if dist.get_rank() == 0:
        torch.save(saved, path)
        print(f"epoch {epoch + 1}: loss {loss.item():.4f}")
dist.destroy_process_group()
