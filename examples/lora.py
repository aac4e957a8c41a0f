"""Fine-tune a pretrained language model on your text with LoRA. It needs transformers and peft.

torchrun --nproc_per_node=2 train_pipeline.py --dataset text --data-dir book.txt \\
    --model examples/lora.py:model --optimizer adamw --lr 1e-3 --batch-size 16
"""

import os

import peft
import transformers
from torch import nn

NAME = os.environ.get("MODEL", "distilbert/distilgpt2")


def tokenizer() -> transformers.PreTrainedTokenizerBase:
    """`--dataset text` looks for this function beside the model's."""
    return transformers.AutoTokenizer.from_pretrained(NAME)


def model() -> nn.Module:
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)
    # transformers 5 has renamed this call, and 6 drops the old name.
    enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # peft knows which layers to adapt in the usual architectures. GPT-2 stores its matrices transposed.
    return peft.get_peft_model(base, peft.LoraConfig(r=8, fan_in_fan_out=base.config.model_type == "gpt2"))
