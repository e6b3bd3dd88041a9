"""What Transformers + PEFT compute, in the terms that Temper reports."""

import json

import peft
import torch
import transformers

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
IGNORED = -100


def error(value, wanted):
    return ((value.double() - wanted.double()).norm() / wanted.double().norm()).item()


def read_rows(model, data):
    """Each row of a JSON Lines file as (ids, labels). Chats have one answer, which ends with EOS."""
    # AutoTokenizer would replace parts of tokenizer.json with those of the class that the model names.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    rows = []
    for row in map(json.loads, data.read_text().splitlines()):
        if "text" in row:
            ids = tokenizer(row["text"]).input_ids + [tokenizer.eos_token_id]
            first_target = 1
        else:
            options = dict(tokenize=True, return_dict=False)
            ids = tokenizer.apply_chat_template(row["messages"], **options)
            ids = ids[: len(ids) - ids[::-1].index(tokenizer.eos_token_id)]
            first_target = len(
                tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, **options)
            )
        rows.append((ids, [IGNORED] * first_target + ids[first_target:]))
    return rows


def make_adapter(model, folder, std=0.005, auto=transformers.AutoModelForCausalLM, **settings):
    """Save a seeded adapter whose B is not zero, so that every matrix has a gradient."""
    torch.manual_seed(0)
    base = auto.from_pretrained(model, dtype=torch.float32)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", **(dict(r=16, lora_alpha=32, target_modules=PROJECTIONS) | settings)
    )
    tuned = peft.get_peft_model(base, config)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=std)
        elif "modules_to_save" in name:
            parameter.data += std * torch.randn_like(parameter)
    tuned.save_pretrained(folder)


class Reference:
    """With bf16: bf16 weights and autocast, and an fp32 adapter, as people train with PEFT."""

    def __init__(
        self,
        model,
        adapter,
        device="cpu",
        dtype=torch.float32,
        auto=transformers.AutoModelForCausalLM,
        **loading,
    ):
        base = auto.from_pretrained(model, dtype=dtype, **loading).to(device)
        self.model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
        self.device, self.dtype = device, dtype
        self.trained = {
            name.replace(".default", "").replace(".modules_to_save", ""): parameter
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if parameter.requires_grad
        }

    def forward(self, rows):
        """The logits at each target and their mean loss, from a padded batch."""

        def padded(lists, value):
            longest = max(map(len, lists))
            return torch.tensor(
                [each + [value] * (longest - len(each)) for each in lists], device=self.device
            )

        ids, labels = padded([ids for ids, _ in rows], 0), padded([labels for _, labels in rows], IGNORED)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            logits = self.model(input_ids=ids, use_cache=False).logits
        targets = labels[:, 1:] != IGNORED
        logits = logits[:, :-1][targets]
        # With an fp32 softmax over a large vocabulary, PyTorch's own gradients are 1e-4 from the exact ones.
        loss = torch.nn.functional.cross_entropy(logits.double(), labels[:, 1:][targets])
        return logits.detach().float().cpu(), loss

    def probe(self, rows):
        """What tests/probe writes."""
        logits, loss = self.forward(rows)
        loss.backward()
        results = {name: parameter.grad.cpu() for name, parameter in self.trained.items()}
        self.model.zero_grad()
        return results | {"logits": logits, "loss": loss.detach().cpu().reshape(1)}

    def train(self, rows, steps, batch_size, lr, warmup, weight_decay, max_grad_norm):
        """Each step's loss and gradient norm, with the rows in order."""
        optimizer = torch.optim.AdamW(self.trained.values(), lr=lr, weight_decay=weight_decay)
        # Transformers' first step has a rate of zero, so Temper's warm-up is a step ahead of it.
        cosine = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, steps).lr_lambdas[0]
        batches = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]
        losses, norms = [], []
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = lr * cosine(step + 1 if step < warmup else step)
            _, loss = self.forward(batches[step % len(batches)])
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(self.trained.values(), max_grad_norm).item())
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses), torch.tensor(norms)
