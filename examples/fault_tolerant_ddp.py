"""Kill a DDP rank in the middle of a step, recover, and end with the weights of a calm run."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mesh_client import Actor, Restart, SupervisionError, current_rank, endpoint, this_host
from mesh_client.spmd import setup_torch_elastic_env

# A new DDP regroups its gradients after one step. With more ranks, that can reorder their sum.
RANKS = 2
STEPS, SAVE_EVERY = 60, 10

Weights = dict[str, Tensor]


class Trainer(Actor):
    """One rank. A replacement starts from the latest checkpoint."""

    def __init__(self, checkpoint: Path, backend: str) -> None:
        self.checkpoint, self.rank = checkpoint, current_rank().rank
        self.device = torch.device(f"cuda:{self.rank}" if backend == "nccl" else "cpu")
        dist.init_process_group(backend, device_id=self.device if backend == "nccl" else None)
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.steps_done = 0
        if checkpoint.exists():
            saved = torch.load(checkpoint, map_location="cpu")
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.steps_done = saved["steps_done"]
        self.ddp = nn.parallel.DistributedDataParallel(self.model)

    @endpoint
    def progress(self) -> int:
        """Return how many steps are done."""
        return self.steps_done

    @endpoint
    def step(self, crash: bool) -> None:
        """Train on one batch. With `crash`, rank 1 dies before the gradients are averaged."""
        batches = torch.Generator().manual_seed(self.steps_done * RANKS + self.rank)
        inputs = torch.randn(32, 8, generator=batches).to(self.device)
        loss = nn.functional.mse_loss(self.ddp(inputs), inputs.sin().sum(1, keepdim=True))
        if crash and self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        self.optimizer.step()
        self.steps_done += 1
        if self.rank == 0 and self.steps_done % SAVE_EVERY == 0:
            self._save()

    @endpoint
    def finish(self) -> Weights:
        """Leave the process group, and return this rank's weights."""
        dist.destroy_process_group()
        return {name: value.cpu() for name, value in self.model.state_dict().items()}

    def _save(self) -> None:
        """A death during the write leaves the previous checkpoint whole."""
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        partial = self.checkpoint.with_suffix(".partial")
        torch.save({**state, "steps_done": self.steps_done}, partial)
        partial.replace(self.checkpoint)


def train(checkpoint: Path, crash_at: set[int]) -> list[Weights]:
    """Return each rank's weights, after a run in which each step of `crash_at` fails once."""
    backend = "nccl" if torch.cuda.device_count() >= RANKS else "gloo"
    # A process group cannot take in a new member, so every rank is replaced.
    restart = Restart(max_restarts=3, scope="mesh")
    with this_host().spawn_procs({"gpus": RANKS}, restart=restart) as procs:
        setup_torch_elastic_env(procs)
        trainers = procs.spawn("trainers", Trainer, checkpoint, backend)
        while True:
            try:
                first = trainers.progress.call().get().values()[0]
                print(f"Training from step {first} over {backend}.")
                for step in range(first, STEPS):
                    crash, crash_at = step in crash_at, crash_at - {step}
                    trainers.step.call(crash).get()
                return list(trainers.finish.call().get().values())
            except SupervisionError as error:
                # Once the budget is spent, the failure is unhandled and ends the script.
                print(error.failure.report())


def main() -> None:
    """Train twice, and compare."""
    with tempfile.TemporaryDirectory() as folder:
        expected, *_ = train(Path(folder, "calm.pt"), crash_at=set())
        recovered = train(Path(folder, "disturbed.pt"), crash_at={25})
    if not all(weights[name].equal(expected[name]) for weights in recovered for name in expected):
        sys.exit("error: the recovered run ended with other weights")
    print("Every rank has the weights of the undisturbed run, bit for bit.")


if __name__ == "__main__":
    main()
