"""Fine-tune on instructions, with the loss on the answers alone. It needs transformers.

A line of instructions.jsonl is {"prompt": ..., "answer": ...}, or {"messages": [...]} with a "role" and a
"content" in each message. The model learns the plain format "user: ...\\nassistant:", not its chat template.

export MODEL=distilbert/distilgpt2
torchrun --nproc_per_node=2 train_oss.py --model hf:$MODEL --optimizer adamw --lr 1e-4 \\
    --dataset examples/instructions.py:data --collate examples/instructions.py:collate --batch-size 8
"""

import hashlib
import json
import os

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from fourways.errors import UserError

FILE = os.environ.get("INSTRUCTIONS", "instructions.jsonl")
TOKENIZER = os.environ["MODEL"]  # it has no default, as another model's tokenizer would fail silently
LONGEST = 512  # tokens


def encode(record: dict, tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, torch.Tensor]:
    turns = [(message["role"], message["content"]) for message in record.get("messages", [])]
    tokens, labels = [], []
    for role, text in turns or [("user", record["prompt"]), ("assistant", record["answer"])]:
        if not isinstance(text, str | int | float):
            raise ValueError(f"what the {role} says is {text!r}, and not text")
        given = f"{role}:" if role == "assistant" else f"{role}: {text}\n"
        given_tokens = tokenizer.encode(given, add_special_tokens=not tokens)
        learnt = []
        if role == "assistant":
            learnt = tokenizer.encode(f" {text}{tokenizer.eos_token}", add_special_tokens=False)
        tokens += given_tokens + learnt
        labels += [-100] * len(given_tokens) + learnt  # -100 has no loss
    if len(tokens) > LONGEST:
        raise ValueError(f"it has {len(tokens)} tokens, and LONGEST in {__file__} is {LONGEST}")
    return {"input_ids": torch.tensor(tokens), "labels": torch.tensor(labels)}


def data() -> tuple[list, list]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    samples = []  # each after a hash of its line
    with open(FILE, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if line.lstrip().startswith("["):
                raise UserError(f"{FILE}, line {number}, starts a JSON array: give one record on each line")
            try:
                if line.strip():
                    code = hashlib.sha256(line.strip().encode()).digest()
                    samples.append((code, encode(json.loads(line), tokenizer)))
            except Exception as error:
                raise UserError(f"{FILE}, line {number}: {error!r}; fix or remove that record") from None
    if not samples:
        raise UserError(f"{FILE} is empty: give one record on each line")
    # A record's own text decides if it is in the tenth that is held out, so more records never move it there.
    highest = max(bytes([26]), min(code for code, _ in samples))
    training = [sample for code, sample in samples if code > highest]
    held_out = [sample for code, sample in samples if code <= highest]

    trained = {sample["input_ids"].numpy().tobytes() for sample in training}
    validation = [sample for sample in held_out if sample["input_ids"].numpy().tobytes() not in trained]
    if not validation:
        raise UserError(f"every held-out record of {FILE} is the same as a trained one: remove the repeats")
    if len(validation) < len(held_out) and os.environ.get("RANK", "0") == "0":
        print(f"left out of validation, as they are trained on: {len(held_out) - len(validation):,} records")
    return training, validation


def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """The padding comes last, where a causal model cannot see it, so it needs no attention mask."""
    padding = {"input_ids": 0, "labels": -100}
    return {key: pad_sequence([sample[key] for sample in samples], True, padding[key]) for key in padding}
