"""Trains one of three small models for a few steps, and prints what PyTorch itself counts.

    python models.py transformer --batch 2 --length 16 --device cuda

The figures are the outside witness for `top --by role` and `fit`.
"""

import argparse
import json
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

TOKENS = 500


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 128)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(3)
        )
        self.head = nn.Linear(128, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden).flatten(0, 1)


class Convolutional(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), pool)
                for a, b, pool in [
                    (3, 32, nn.MaxPool2d(2)),
                    (32, 64, nn.MaxPool2d(2)),
                    (64, 128, nn.AdaptiveAvgPool2d(2)),
                ]
            )
        )
        self.head = nn.Linear(512, TOKENS)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(images).flatten(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 128)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True)
        self.head = nn.Linear(256, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)


MODELS = {"transformer": Transformer, "convolutional": Convolutional, "recurrent": Recurrent}


def batch_for(name: str, batch: int, length: int) -> tuple[Tensor, Tensor]:
    if name == "convolutional":
        return torch.randn(batch, 3, length, length), torch.randint(TOKENS, (batch,))
    return torch.randint(TOKENS, (batch, length)), torch.randint(TOKENS, (batch * length,))


def storages(tensors: list[Tensor], device: str) -> dict[int, int]:
    here = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == device]
    return {storage.data_ptr(): storage.nbytes() for storage in here}


class Witness:
    """Takes the tensors' own sizes, and counts what autograd saves through its hooks."""

    def __init__(self, model: nn.Module, device: str) -> None:
        self.model, self.device = model, device
        self.saved: dict[int, int] = {}
        self.given: dict[int, int] = {}

    def forward(self, batch: list[Tensor]) -> AbstractContextManager[None]:
        def count(tensor: Tensor) -> Tensor:
            self.saved.update(storages([tensor], self.device))
            return tensor.detach()

        self.saved, self.given = {}, storages(batch, self.device)
        return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)

    def figures(self, optimizer: torch.optim.Optimizer) -> dict[str, int]:
        """Call this after the optimizer's step, while the gradients are still there."""
        model, device = self.model, self.device
        weights = storages([*model.parameters(), *model.buffers()], device)
        state = [tensor for own in optimizer.state.values() for tensor in own.values()]
        older = weights | self.given
        figures = {
            "parameters": sum(weights.values()),
            "gradients": sum(storages([p.grad for p in model.parameters()], device).values()),
            "optimizer": sum(storages(state, device).values()),
            "activations": sum(size for at, size in self.saved.items() if at not in older),
        }
        if device == "cuda":
            figures["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
            figures["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
        return figures


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--batch", type=int, default=8)
    options.add_argument("--length", type=int, default=32)
    options.add_argument("--steps", type=int, default=3)
    options.add_argument("--device", default="cpu")
    return options


def main() -> None:
    known = parser(__doc__)
    known.add_argument("model", choices=MODELS)
    known.add_argument("--autocast", type=int, default=0, help="1 trains in mixed precision")
    known.add_argument("--snapshot", metavar="FILE", help="also write PyTorch's own snapshot")
    options = known.parse_args()
    if options.snapshot:
        torch.cuda.memory._record_memory_history(stacks="python")

    model = MODELS[options.model]().to(options.device)
    optimizer = torch.optim.AdamW(model.parameters())
    witness = Witness(model, options.device)
    for _ in range(options.steps):
        batch = batch_for(options.model, options.batch, options.length)
        inputs, targets = (tensor.to(options.device) for tensor in batch)
        optimizer.zero_grad()
        precision = torch.autocast(options.device, torch.float16, enabled=bool(options.autocast))
        with witness.forward([inputs, targets]), precision:
            loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()

    if options.snapshot:
        torch.cuda.memory._dump_snapshot(options.snapshot)
    print(json.dumps(witness.figures(optimizer)))


if __name__ == "__main__":
    main()
