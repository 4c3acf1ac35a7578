"""What each machine of test_spot_machines.py runs: spot_script.py KIND. It is slow until the file
`hurry` is there, and notes when it has had the model and when it has first contributed."""

import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import starling

EXAMPLES, EPOCHS, GLOBAL_BATCH = 1000, 3, 32


class Pace:
    def __init__(self, worker):
        self.worker, self.healed_at, self.has_told = worker, worker.steps, False

    def before_batch(self):
        if not Path("hurry").exists():
            time.sleep(0.15)
        driver = self.worker._driver
        counts = driver.share if driver.terms.global_batch else not driver.brief.is_behind
        if counts and not self.has_told:
            self.has_told = True
            print("contributes after", self.worker.steps - self.healed_at, flush=True)


def fine_tune(*, is_alone=False):
    """LoRA under the Trainer. Alone, it is plain Transformers with the whole batch."""
    import peft
    import transformers
    from test_frameworks import passages, tiny_gpt

    import starling.transformers

    class Paced(starling.transformers.Trainer):
        pace = None

        def compute_loss(self, *arguments, **keywords):
            self.pace = self.pace or Pace(self.worker)
            self.pace.before_batch()
            return super().compute_loss(*arguments, **keywords)

    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(tiny_gpt(), lora)
    args = transformers.TrainingArguments(
        f"trained-{os.getpid()}",
        use_cpu=True,
        num_train_epochs=EPOCHS,
        learning_rate=0.01,
        warmup_steps=5,
        per_device_train_batch_size=GLOBAL_BATCH if is_alone else 4,
        save_strategy="no",
        disable_tqdm=True,
    )
    data = passages(EXAMPLES)
    trainer = (transformers.Trainer if is_alone else Paced)(model, args, train_dataset=data)
    if is_alone:
        order = torch.utils.data.DistributedSampler(data, 1, 0, seed=args.seed)
        trainer._get_train_sampler = lambda *_: order
    trainer.train()
    return peft.get_peft_model_state_dict(model)


class Tally(torch.optim.Optimizer):
    """Adds 1 wherever there is a gradient, so the model counts each example's steps."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        (counts,) = self.param_groups[0]["params"]
        if counts.grad is not None:
            counts += counts.grad > 0


def count():
    model = torch.nn.Embedding.from_pretrained(torch.zeros(EXAMPLES, 1), freeze=False)
    optimizer = Tally(model.parameters())
    with starling.attach(None, model, optimizer=optimizer) as worker:
        pace, data = Pace(worker), range(EXAMPLES)
        loader = DataLoader(data, 4, sampler=worker.sampler(data))
        for _ in range(worker.epoch, EPOCHS):
            for batch in loader:
                pace.before_batch()
                model(batch).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    torch.set_num_threads(1)
    assert "STARLING_INVITE" not in os.environ
    torch.save({"fine_tune": fine_tune, "count": count}[sys.argv[1]](), "result.pt")
