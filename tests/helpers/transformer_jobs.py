"""Tiny models of the transformers library, built from their configs, and data for them."""

import peft
import tokenizers
import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
VOCABULARY = 30


def gpt2(vocabulary=VOCABULARY):
    options = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    sizes = {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 32}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=vocabulary, **sizes, **options))


def llama():
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=1, **SIZES)
    return transformers.LlamaForCausalLM(config)


def bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=3, **SIZES, **NO_DROPOUT)
    return transformers.BertForSequenceClassification(config)


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, **SIZES, **NO_DROPOUT)
    return transformers.ViTForImageClassification(config)


def checkpoint_blocks(model, reentrant):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})


def lora():
    base = llama()
    checkpoint_blocks(base, reentrant=False)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(base, config)


def reentrant():
    model = gpt2()
    checkpoint_blocks(model, reentrant=True)
    return model


def sentences():
    """Of unlike lengths, as lists, which is how a tokenizer leaves them."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 12, (35,), generator=generator).tolist()
    samples = [
        {"input_ids": torch.randint(1, VOCABULARY, (n,), generator=generator).tolist()} for n in lengths
    ]
    return samples[:24], samples[24:]


def pad(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": tokens.where(tokens > 0, -100),
    }


def pad_with_a_class(samples):
    batch = pad(samples)
    return batch | {"labels": batch["input_ids"][:, 0] % 3}


def pictures():
    images = torch.randn(35, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    samples = [{"pixel_values": image, "labels": number % 3} for number, image in enumerate(images)]
    return samples[:24], samples[24:]


stack = torch.utils.data.default_collate


class Relaying(nn.Module):
    """Its blocks hand on a second value, which a cut at the blocks would lose. No tracer can follow it."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Bilinear(4, 4, 4) for _ in range(3))

    def forward(self, x):
        first = x if x.sum() < 1e9 else -x
        memory = torch.ones_like(x)
        for block in self.blocks:
            first, memory = block(first, memory), first
        return first


class Stacked(nn.Module):
    """It can be cut both by tracing and at its blocks, into different layers."""

    def __init__(self, num_classes):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, num_classes)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def mostly_short():
    """One sample in 32 is long."""
    return [{"input_ids": [1 + i % 9] * (120 if i % 32 == 20 else 8)} for i in range(64)]


def save_language_model(folder):
    """A folder as the hub would give it, with a tokenizer of single characters."""
    letters = {letter: number for number, letter in enumerate(["<|endoftext|>", "Ġ", "Ċ", *"abcdefghij."])}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    gpt2(len(letters)).save_pretrained(folder)


def byte_llama():
    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 160}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def packed(samples):
    """One long row for all the samples."""
    return transformers.DataCollatorWithFlattening()(samples)


def doubled(samples):
    """Two rows for each sample, as a preference loss has."""
    return pad([*samples, *({"input_ids": sample["input_ids"][::-1]} for sample in samples)])


def tagged(samples):
    batch = pad(samples)
    return batch | {"labels": (batch["input_ids"] % 3).where(batch["input_ids"] > 0, -100)}


def several_labels(samples):
    batch = pad(samples)
    return batch | {"labels": torch.stack([batch["input_ids"][:, 0] % n == 0 for n in (2, 3)], 1).float()}


def uncached_llama():
    model = llama()
    model.config.use_cache = False  # or it would not keep packed samples apart
    return model


def mixtral():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(
        vocab_size=256, num_key_value_heads=1, use_cache=False, **SIZES, **options
    )
    return transformers.MixtralForCausalLM(config)


def save_word_model(folder, words=VOCABULARY, lowercase=False):
    """A Llama, with a tokenizer of the words w0, w1 and so on that puts w1 first."""
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(words)}, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    if lowercase:
        inner.normalizer = tokenizers.normalizers.Lowercase()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="w1", eos_token="w2"
    ).save_pretrained(folder)
    torch.manual_seed(0)
    llama().save_pretrained(folder)
    return f"hf:{folder}"
