"""Fine-tunes distilgpt2 on Python's own reference manual, with DiLoCo. It needs transformers.

    starling node diloco.toml --name hub &
    python diloco.py &
    python diloco.py

Kill either script and start it again: it goes on with its schedule and its data.
Each takes about 4 GB of memory.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import starling

NAME = "distilbert/distilgpt2"
LENGTH = 64
STEPS = 12 * 5  # The file's steps, times its local_steps.

device = starling.device()
model = AutoModelForCausalLM.from_pretrained(NAME).to(device).train()
tokens = AutoTokenizer.from_pretrained(NAME)("".join(topics.values()), verbose=False).input_ids
passages = torch.tensor(tokens).unfold(0, LENGTH, LENGTH).to(device)
is_held_out = torch.arange(len(passages)) % 100 == 0
data, held_out = passages[~is_held_out], passages[is_held_out]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = get_cosine_schedule_with_warmup(optimizer, STEPS // 10, STEPS)


def evaluate(model: torch.nn.Module) -> dict[str, float]:
    return {"loss": model(held_out, labels=held_out).loss}


with starling.attach(
    Path(__file__).with_suffix(".toml"),
    model,
    node="spot",
    optimizer=optimizer,
    scheduler=scheduler,
    evaluate=evaluate,
) as worker:
    torch.manual_seed(worker.rank)  # So that dropout differs between workers.
    for batch in worker.batches(DataLoader(data, 2, sampler=worker.sampler(data))):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        worker.log(loss=loss, lr=scheduler.get_last_lr()[0])
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
