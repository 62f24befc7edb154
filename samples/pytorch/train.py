"""Trains a small transformer to count, with phases of its own around the automatic ones.

    python train.py --record traces
    poolscope record -- python train.py

`--grow` lengthens the sequences at every step, which ends by running out of memory.
"""

import argparse

import poolscope

# isort: split
import torch
from torch import Tensor, nn

TOKENS = 256


class Model(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers)
        )
        self.head = nn.Linear(width, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        logits: Tensor = self.head(hidden)
        return logits


def loss_of(model: Model, batch: int, length: int, device: str) -> Tensor:
    starts = torch.randint(TOKENS, (batch, 1), device=device)
    tokens = (starts + torch.arange(length + 1, device=device)) % TOKENS
    logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@poolscope.phase("evaluate")
def evaluate(model: Model, length: int, device: str) -> float:
    with torch.no_grad():
        return float(loss_of(model.eval(), 64, length, device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", metavar="DIR")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--grow", type=int, default=0, metavar="TOKENS")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.record:
        poolscope.start(options.record)
    poolscope.label("model", "transformer")

    with poolscope.phase("build"):
        model = Model(width=128, layers=2).to(options.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with poolscope.phase("train"):
        for step in range(options.steps):
            loss_of(model, options.batch, 64 + step * options.grow, options.device).backward()
            optimizer.step()
            optimizer.zero_grad()
    poolscope.mark("trained")
    print(f"loss {evaluate(model, 64, options.device):.2f}")


if __name__ == "__main__":
    main()
