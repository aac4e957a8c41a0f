import torch
from accelerate import Accelerator
from task import STOP, accumulation, clip, folder, lr, make_model, rows
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=accumulation)
model = make_model()
loader = DataLoader(rows, batch_size=4)
optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
done = 0
if (folder / "state").exists():
    accelerator.load_state(folder / "state")
    done = int((folder / "done").read_text())

for number, (inputs, labels) in enumerate(loader):
    if number not in range(done * accumulation, STOP * accumulation):
        continue
    with accelerator.accumulate(model):
        accelerator.backward(model(inputs, labels)["loss"])
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()

accelerator.save_state(folder / "state")
(folder / "done").write_text(str(STOP))
