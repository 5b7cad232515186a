"""One rank of a Llama under FSDP2. As a script, it is the ranks that torchrun starts."""

import os
import sys
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

RANKS, BATCH, LENGTH = 2, 2, 64
SAVED_STEP = 2

SIZES: dict[str, dict[str, Any]] = {
    "10M": {"vocab_size": 8192, "hidden_size": 288, "intermediate_size": 768}
    | {"num_hidden_layers": 8, "num_attention_heads": 6, "num_key_value_heads": 6},
    "135M": {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    | {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3},
}
"""By their number of parameters. The larger has the shape of SmolLM2-135M."""


def save_model(size: str, folder: Path) -> None:
    """Write a model with random weights, since a trial cannot download one."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES[size], tie_word_embeddings=True)
    llama: Any = transformers.LlamaForCausalLM
    llama(config).save_pretrained(folder)


class Rank:
    """The same rank takes the same steps, whoever started it."""

    def __init__(self, folder: Path, mesh: DeviceMesh) -> None:
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for module in (*self._model.train().model.layers, self._model):
            fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4)

    def backward(self, step: int) -> float:
        """Compute the gradients of this rank's batch for a step, and return its loss."""
        seeded = torch.Generator().manual_seed(step * RANKS + dist.get_rank())
        tokens = torch.randint(self._model.config.vocab_size, (BATCH, LENGTH), generator=seeded)
        loss = self._model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return float(loss.item())

    def update(self) -> None:
        """Apply the gradients."""
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        """Return this rank's shards of the model and of the optimizer's state."""
        model, optimizer = get_state_dict(self._model, self._optimizer)
        return {"model_state_dict": model, "optim_state_dict": optimizer}

    def load(self, state: dict[str, Any]) -> None:
        """Take over a `state` that has been filled."""
        set_state_dict(self._model, self._optimizer, **state)


def main(address: str, folder: str) -> None:
    """Train for ever, from the checkpoint if there is one. The last rank reports each step."""
    # torchrun's store outlives a restart, and gloo would find the dead ranks' addresses in it.
    store, number, size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=number, world_size=size)
    rank, done = Rank(Path(folder), init_device_mesh("cpu", (size,))), 0
    if ((checkpoint := Path(folder, "checkpoint")) / ".metadata").exists():
        dcp.load(state := rank.state(), checkpoint_id=checkpoint)
        rank.load(state)
        done = SAVED_STEP
    trial = Client(address) if number == size - 1 else None
    for step in range(done + 1, sys.maxsize):
        loss = rank.backward(step)
        rank.update()
        if trial:
            trial.send((step, loss, os.getpid()))
        if step == SAVED_STEP:
            dcp.save(rank.state(), checkpoint_id=checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
