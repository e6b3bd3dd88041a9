"""Adapters that PEFT saves with more than LoRA matrices, or in another file."""

import peft
import torch
import transformers

TABLES = ["embed_tokens", "lm_head"]
# Whether the base's tables are tied, how many tokens it gains, and PEFT's settings for a vocabulary of n.
CASES = {
    "grown": (False, 3, lambda n: {}),
    "grown_tied": (True, 3, lambda n: {}),
    "shrunk_tied": (True, -2, lambda n: {}),
    "grown_trained": (False, 3, lambda n: dict(modules_to_save=TABLES)),
    "grown_trained_head": (True, 3, lambda n: dict(modules_to_save=["lm_head"])),
    "rows_tied": (True, 0, lambda n: dict(trainable_token_indices=[n - 1, 2])),
    "rows_grown": (
        False,
        3,
        lambda n: dict(trainable_token_indices=dict(embed_tokens=[n - 1], lm_head=[2, 5])),
    ),
    "rows_grown_tied": (True, 3, lambda n: dict(trainable_token_indices=[n - 1, 2])),
    "pickled": (False, 0, lambda n: {}),
    "vision": (True, 0, lambda n: {}),
}


def load_base(name, folder):
    auto = transformers.AutoModelForImageTextToText if name == "vision" else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32)
    if CASES[name][1]:
        model.resize_token_embeddings(model.config.vocab_size + CASES[name][1], mean_resizing=False)
    return model


def save_adapter(name, base, folder):
    """Returns the tuned model."""
    torch.manual_seed(0)
    model = load_base(name, base)
    settings = CASES[name][2](model.get_input_embeddings().num_embeddings)
    tuned = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], **settings)
    )
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, safe_serialization=name != "pickled")
    return tuned.eval()
