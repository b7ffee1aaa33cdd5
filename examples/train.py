"""Trains a small classifier of sequences through a recurrence that is written as a texpr formula.

Nobody writes its backward pass: texpr derives that. The same model in plain torch trains beside it, from the same
weights and on the same batches. Needs torch. Run: python examples/train.py [STEPS]
"""

import copy
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn import functional

import texpr as tx
from texpr.torch import custom_op

TOKENS, WIDTH = 8, 32


@tx.op(gate="f32[B, L, D]", value="f32[B, L, D]")
def gated_memory(gate, value):
    """A memory that each step blends with a new value, as far as the gate lets it."""

    def step(t, memory):
        share = tx.sigmoid(gate[:, t])
        return (1 - share) * memory + share * tx.tanh(value[:, t]), None

    batch, length, width = gate.shape
    return tx.recur(step, tx.ops.zeros((batch, width)), extent=length)[0]


def gated_memory_in_torch(gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    memory = torch.zeros_like(gate[:, 0])
    for t in range(gate.shape[1]):
        share = gate[:, t].sigmoid()
        memory = (1 - share) * memory + share * value[:, t].tanh()
    return memory


class Classifier(nn.Module):
    def __init__(self, remember: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.remember = remember
        self.embedding, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.gate, self.value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        return self.head(self.remember(self.gate(x), self.value(x)))


def batches(count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields sequences of zeros, of any length, with one other token somewhere. The task is to recall that token."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        length = int(torch.randint(9, 24, (), generator=generator))
        answers, places = (
            torch.randint(low, high, (64, 1), generator=generator) for low, high in ((1, TOKENS), (0, length))
        )
        yield torch.zeros(64, length, dtype=torch.long).scatter(1, places, answers), answers[:, 0]


def train(model: nn.Module, steps: int) -> list[float]:
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for tokens, answers in batches(steps):
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(tokens), answers)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def both_losses(steps: int) -> tuple[list[float], list[float]]:
    """Returns the loss at each step with texpr, and in eager mode."""
    torch.manual_seed(0)
    eager = Classifier(gated_memory_in_torch)
    ours = copy.deepcopy(eager)
    ours.remember = custom_op(gated_memory)
    return train(torch.compile(ours, backend="texpr", fullgraph=True, dynamic=True), steps), train(eager, steps)


if __name__ == "__main__":
    print("step   texpr   eager")
    for number, (loss, expected) in enumerate(zip(*both_losses(int(sys.argv[1]) if sys.argv[1:] else 61))):
        if number % 10 == 0:
            print(f"{number:4} {loss:7.4f} {expected:7.4f}")
