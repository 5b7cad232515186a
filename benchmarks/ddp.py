"""One rank of a small transformer under DDP. As a script, it is the ranks that torchrun starts."""

import os
import sys
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
from torch import nn

BATCH, CONTEXT, WIDTH = 16, 48, 96


class Rank:
    """The same rank takes the same steps, whoever started it."""

    def __init__(self, rank: int, ranks: int, init_method: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method, rank=rank, world_size=ranks)
        torch.manual_seed(rank)
        layers = (
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self._model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        self._optimizer = torch.optim.AdamW(self._model.parameters())

    def step(self) -> float:
        """Train on one batch, and return its loss."""
        batch = torch.randn(BATCH, CONTEXT, WIDTH)
        loss = nn.functional.mse_loss(self._model(batch), batch.flip(2))
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.item()


def main(address: str) -> None:
    """Take as many steps in a plain loop as the trial asks for, again and again."""
    rank = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
    with Client(address) as trial:
        while True:
            trial.send([rank.step() for _ in range(trial.recv())])


if __name__ == "__main__":
    main(sys.argv[1])
