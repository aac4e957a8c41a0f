import os

import torch
import torch.distributed as dist
from torch import nn

from train_oss import ShardedOptimizer

device = torch.device("cpu")
if torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    device = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(device))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 3)).to(device)
batches = [(inputs, inputs[:, :3].argmax(1)) for inputs in torch.randn(20, 48, 20)]

optimizer = ShardedOptimizer(model, torch.optim.AdamW, lr=1e-3)
for batch in batches:
    inputs, targets = (part.chunk(dist.get_world_size())[dist.get_rank()].to(device) for part in batch)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()

if dist.get_rank() == 0:
    torch.save(model.state_dict(), "model.pt")
dist.destroy_process_group()
