"""Fine-tunes distilgpt2 under Hugging Face's Trainer, and prints what PyTorch itself counts.

    python finetune.py --batch 2 --length 16 --device cuda

It takes the options of models.py, needs `transformers` and `accelerate`, and downloads the model.
"""

import json
import os
import tempfile
from typing import Any

# On a GPU, transformers would otherwise download kernels, which the fake runtime cannot run.
os.environ["USE_HUB_KERNELS"] = "0"

import torch
from models import Witness, parser
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


def main() -> None:
    options = parser(__doc__).parse_args()
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    tokens = list(range(options.length))
    witness, figures = Witness(model, options.device), {}

    class Watched(Trainer):
        def compute_loss(self, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
            with witness.forward(list(inputs.values())):
                return super().compute_loss(model, inputs, *more, **named)

    class Counter(TrainerCallback):
        def on_optimizer_step(self, *_: Any, optimizer: torch.optim.Optimizer, **__: Any) -> None:
            figures.update(witness.figures(optimizer))

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            per_device_train_batch_size=options.batch,
            max_steps=options.steps,
            use_cpu=options.device == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        examples = [{"input_ids": tokens, "labels": tokens}] * (options.batch * options.steps)
        Watched(model, settings, train_dataset=examples, callbacks=[Counter()]).train()
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
