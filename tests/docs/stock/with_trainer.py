import functools  # noqa: F401

import transformers
from task import STOP, accumulation, clip, folder, lr, make_model, rows

arguments = transformers.TrainingArguments(
    folder,
    use_cpu=True,
    ddp_backend="gloo",
    bf16=True,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=accumulation,
    max_grad_norm=clip,
    learning_rate=lr,
    weight_decay=0.1,
    lr_scheduler_type="constant",
    max_steps=STOP,
    save_steps=2,
    disable_tqdm=True,
    report_to=[],
)
samples = [{"inputs": inputs, "labels": labels} for inputs, labels in rows]
trainer = transformers.Trainer(make_model(), arguments, train_dataset=samples)
trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
