"""Teach a Hugging Face language model to name the larger of two numbers, with asynchronous GRPO.

FSDP2 trainers publish their weights to a store. A pool of generators pulls them, and samples while
the trainers train. One generator is killed on the way, and is replaced.
"""

import collections
import logging
import os
import random
import re
import signal
import statistics
import sys
import time
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from mesh_client import Actor, Future, ProcMesh, Restart, endpoint, per_rank, proc_device, this_host
from mesh_client.pool import Pool
from mesh_client.spmd import device_mesh
from mesh_client.store import StateStore

NEW_TOKENS = 3
CLIP = 0.2
# Procs fork from a process that has imported these, so that a replacement starts quickly.
PRELOAD = ["transformers", "mesh_client.store"]


def new_problem() -> tuple[str, int]:
    """Return a prompt and its answer."""
    a, b = random.sample(range(10), 2)
    return f"The larger of {a} and {b} is", max(a, b)


def reward(completion: str, answer: int) -> float:
    """Return 1 if the first number in a completion is the answer, and otherwise 0."""
    return float(re.findall(r"\d+", completion)[:1] == [str(answer)])


class Group(NamedTuple):
    """Completions of one prompt, a row for each."""

    version: int  # Of the weights that sampled them.
    tokens: Tensor  # The prompt, and then the completion.
    log_probs: Tensor  # Of each token but the first, under those weights.
    sampled: Tensor  # Which of those tokens are the completion's.
    rewards: Tensor

    def advantages(self) -> Tensor:
        """How much better each completion is than the others. GRPO needs no critic for that."""
        return (self.rewards - self.rewards.mean()) / (self.rewards.std() + 1e-4)


def grpo_loss(log_ratios: Tensor, advantages: Tensor, sampled: Tensor) -> Tensor:
    """Return the clipped objective, negated, as a mean over each completion and then over all."""
    ratios, advantages = log_ratios.exp(), advantages[:, None]
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -((gains * sampled).sum(1) / sampled.sum(1)).mean()


def log_probs_of(tokens: Tensor, logits: Tensor) -> Tensor:
    """Return the log-probability of each token under the logits at its position."""
    return logits.log_softmax(2).gather(2, tokens[:, :, None])[:, :, 0]


def load_model(name: str) -> nn.Module:
    """Return a model without dropout, so that trainers and generators compute the same."""
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


class Generator(Actor):
    """Samples with weights from the store. It has no state to lose, so a replacement carries on."""

    def __init__(self, model_name: str, store: StateStore) -> None:
        self.model = load_model(model_name).to(proc_device())
        self.model.generation_config = transformers.GenerationConfig()  # No penalties or cut-offs.
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        self.store, self.version = store, -1

    @endpoint
    def rollout(self, prompt: str, answer: int, samples: int, min_version: int) -> Group:
        """Complete a prompt several times, and score each completion."""
        if self.version < min_version:
            self.version = self.store.pull(self.model.state_dict(), min_version=min_version).get()
        inputs = self.tokenizer([prompt] * samples, return_tensors="pt").to(proc_device())
        length, end = inputs.input_ids.shape[1], self.tokenizer.eos_token_id
        output = self.model.generate(
            inputs.input_ids,
            attention_mask=inputs.attention_mask,
            do_sample=True,
            top_k=0,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=end,
            pad_token_id=end,
            output_logits=True,
            return_dict_in_generate=True,
        )
        completions = output.sequences[:, length:]
        log_probs = log_probs_of(completions, torch.stack(output.logits, 1))
        ends = (completions == end).int()
        sampled = ends.cumsum(1) == ends  # Up to and including the first end.
        texts = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        return Group(
            self.version,
            output.sequences.cpu(),
            nn.functional.pad(log_probs, (length - 1, 0)).cpu(),
            nn.functional.pad(sampled, (length - 1, 0)).cpu(),
            torch.tensor([reward(text, answer) for text in texts]),
        )

    @endpoint
    def crash(self) -> None:
        """Die as a proc does that runs out of memory."""
        os.kill(os.getpid(), signal.SIGKILL)


class Trainer(Actor):
    """One rank. It holds a shard of the model and of the optimizer's state."""

    def __init__(self, model_name: str, store: StateStore, lr: float) -> None:
        mesh, self.model, self.store = device_mesh(), load_model(model_name), store
        for layer in next(each for each in self.model.modules() if isinstance(each, nn.ModuleList)):
            fully_shard(layer, mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)
        store.publish(self.model.state_dict(), version=0).get()

    @endpoint
    def step(self, step: int, groups: list[Group]) -> tuple[float, float]:
        """Train on this rank's groups, and publish the new weights as version `step`.

        Returns the gradient's norm, and how far the generators' log-probabilities were from ours.
        """

        def batch(tensors: list[Tensor]) -> Tensor:
            rows = [row for tensor in tensors for row in tensor]
            return nn.utils.rnn.pad_sequence(rows, batch_first=True).to(proc_device())

        tokens, sampled = batch([g.tokens for g in groups]), batch([g.sampled for g in groups])
        advantages = torch.cat([group.advantages() for group in groups]).to(proc_device())
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        log_ratios = log_probs_of(tokens[:, 1:], logits) - batch([g.log_probs for g in groups])
        grpo_loss(log_ratios, advantages, sampled).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).full_tensor()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.store.publish(self.model.state_dict(), version=step).get()
        return norm.item(), log_ratios[sampled].abs().mean().item()

    def __cleanup__(self, error: BaseException | None) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()


class ReplayBuffer:
    """Orders groups `lag` steps before they are needed, so that none is more out of date."""

    def __init__(self, pool: Pool, groups: int, samples: int, lag: int) -> None:
        self.rollout = pool.rollout.options(retries=3)  # If a generator dies, another takes over.
        self.groups, self.samples, self.lag = groups, samples, lag
        self.ordered: collections.deque[Future[Group]] = collections.deque()

    def take(self, version: int) -> list[Group]:
        """Return the groups for the step that starts from the weights of `version`."""
        while len(self.ordered) < self.groups * (1 + self.lag):
            self.ordered.append(self.rollout.route(*new_problem(), self.samples, version))
        return [self.ordered.popleft().get() for _ in range(self.groups)]


def train(trainer_procs: ProcMesh, generator_procs: ProcMesh, options: Namespace) -> list[float]:
    """Return the mean reward of each step."""
    store = StateStore("weights")
    trainers = trainer_procs.spawn("trainers", Trainer, options.model, store, options.lr)
    generators = generator_procs.spawn("generators", Generator, options.model, store)
    buffer = ReplayBuffer(Pool(generators, by="dp"), options.groups, options.samples, options.lag)
    rewards, ranks, began = [], len(trainers), time.monotonic()
    for step in range(1, options.steps + 1):
        if step == options.kill_at:
            generators.slice(dp=0).crash.broadcast()
        groups = buffer.take(version=step - 1)
        parts = per_rank(groups[rank::ranks] for rank in range(ranks))
        norms, drifts = zip(*trainers.step.call(step, parts).get().values(), strict=True)
        rewards.append(statistics.fmean(group.rewards.mean() for group in groups))
        print(
            f"step {step}: reward {rewards[-1]:.2f}, gradient {norms[0]:.2f}, "
            f"lag {step - 1 - min(group.version for group in groups)}, "
            f"drift {statistics.fmean(drifts):.4f}, {time.monotonic() - began:.0f} s",
            flush=True,
        )
    return rewards


def parse_options() -> Namespace:
    """Parse the command line."""
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--trainers", type=int, default=2, help="ranks that share the model")
    add("--generators", type=int, default=2, help="replicas in the pool")
    add("--steps", type=int, default=36, help="of the optimizer")
    add("--groups", type=int, default=4, help="prompts in a step")
    add("--samples", type=int, default=16, help="completions of each prompt")
    add("--lag", type=int, default=1, help="the most steps by which a sample may be out of date")
    add("--lr", type=float, default=1e-5, help="the learning rate")
    add("--kill-at", type=int, default=10, metavar="STEP", help="kills a generator; 0 for never")
    options = parser.parse_args()
    for name in ("trainers", "generators", "steps", "groups", "samples", "lag", "lr"):
        if not getattr(options, name) >= (least := {"samples": 2, "lag": 0, "lr": 0}.get(name, 1)):
            parser.error(f"--{name} must be at least {least}")
    if options.groups % options.trainers:
        parser.error(f"{options.groups} groups cannot be divided among {options.trainers} trainers")
    return options


def main() -> None:
    """Start the procs, a GPU for each if there are any, and train."""
    options, host = parse_options(), this_host()
    shared = {"preload": PRELOAD, "devices": "free" if host.resources().get().item().gpus else None}
    try:
        transformers.AutoConfig.from_pretrained(options.model)
        trainer_procs = host.spawn_procs({"fsdp": options.trainers}, **shared)
        generator_procs = host.spawn_procs({"dp": options.generators}, restart=Restart(), **shared)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    with trainer_procs, generator_procs:
        for procs in (trainer_procs, generator_procs):  # Or each would log its HTTP requests.
            procs.logging_option(level=logging.WARNING).get()
        rewards = train(trainer_procs, generator_procs, options)
    first, last = statistics.fmean(rewards[:5]), statistics.fmean(rewards[-5:])
    print(f"The mean reward was {first:.2f} in the first 5 steps, and {last:.2f} in the last 5.")


if __name__ == "__main__":
    main()
