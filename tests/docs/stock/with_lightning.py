import lightning
import torch
from task import STOP, accumulation, clip, folder, lr, make_model, rows
from torch.utils.data import DataLoader, Subset


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        return self.model(*batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=lr)


trainer = lightning.Trainer(
    strategy="ddp",
    accelerator="cpu",
    devices=2,
    precision="bf16-mixed",
    accumulate_grad_batches=accumulation,
    gradient_clip_val=clip,
    max_epochs=STOP // 2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
path = folder / "last.ckpt"
two_steps = DataLoader(Subset(rows, range(16 * accumulation)), batch_size=4)
trainer.fit(Module(), two_steps, ckpt_path=path if path.exists() else None)
trainer.save_checkpoint(path)
