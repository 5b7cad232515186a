"""Reinforcement learning on three meshes: generators, a replay buffer and a learner.

The policy sees some numbers, and is rewarded for pointing at the largest. Generators pull the
learner's weights through a `TensorBundle`. One of them is killed on the way, and is replaced.
"""

import os
import signal
import statistics
import sys
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mesh_client import Actor, Restart, SupervisionError, current_rank, endpoint, this_host
from mesh_client.rdma import TensorBundle

GENERATORS, CHOICES, EPISODES = 2, 4, 128
STEPS, REMEMBERED_STEPS, KILL_AT = 60, 3, 25
LEARNING_RATE, CLIP = 1.0, 0.2


class Episodes(NamedTuple):
    """A row for each episode."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor


def new_policy() -> nn.Module:
    """Return a network that gives each choice's log-probability."""
    return nn.Sequential(
        nn.Linear(CHOICES, 32), nn.Tanh(), nn.Linear(32, CHOICES), nn.LogSoftmax(dim=1)
    )


class ReplayBuffer(Actor):
    """Keeps the episodes of the last few steps."""

    def __init__(self) -> None:
        self.kept: dict[tuple[int, int], Episodes] = {}

    @endpoint
    def add(self, step: int, rank: int, episodes: Episodes) -> None:
        """Keep a generator's episodes. Adding them twice is harmless."""
        self.kept = {key: old for key, old in self.kept.items() if key[0] > step - REMEMBERED_STEPS}
        self.kept[step, rank] = episodes

    @endpoint
    def recent(self) -> Episodes:
        """Return all that is kept, in an order that does not depend on who was quicker."""
        batches = [self.kept[key] for key in sorted(self.kept)]
        return Episodes(*map(torch.cat, zip(*batches, strict=True)))


class Learner(Actor):
    """Improves the policy with PPO's clipped objective."""

    def __init__(self, replay: ReplayBuffer) -> None:
        torch.manual_seed(0)
        self.replay, self.policy = replay, new_policy()
        self.bundle = TensorBundle(self.policy.state_dict())

    @endpoint
    def weights(self) -> TensorBundle:
        """Return a handle to the live weights. It stays good, since updates are in place."""
        return self.bundle

    @endpoint
    def learn(self) -> None:
        """Take one gradient step."""
        observations, actions, log_probs, rewards = self.replay.recent.call_one().get()
        ratios = (self.policy(observations).gather(1, actions) - log_probs).exp()
        advantages = rewards - rewards.mean()
        gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        parameters = list(self.policy.parameters())
        gradients = torch.autograd.grad(gain.mean(), parameters)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter += LEARNING_RATE * gradient


class Generator(Actor):
    """Plays episodes. It has no state to lose, so a replacement just carries on."""

    def __init__(self, weights: TensorBundle, replay: ReplayBuffer) -> None:
        self.weights, self.replay, self.rank = weights, replay, current_rank().rank
        self.policy = new_policy().requires_grad_(False)

    @endpoint
    def play(self, step: int, crash: bool = False) -> float:
        """Pull the weights, fill the replay buffer, and return the mean reward."""
        self.weights.read_into(self.policy.state_dict()).get()
        if crash:
            os.kill(os.getpid(), signal.SIGKILL)
        dice = torch.Generator().manual_seed(step * GENERATORS + self.rank)
        observations = torch.randn(EPISODES, CHOICES, generator=dice)
        log_probs = self.policy(observations)
        actions = torch.multinomial(log_probs.exp(), 1, generator=dice)
        rewards = (actions == observations.argmax(dim=1, keepdim=True)).float()
        episodes = Episodes(observations, actions, log_probs.gather(1, actions), rewards)
        self.replay.add.call_one(step, self.rank, episodes).get()
        return rewards.mean().item()


def generate(generators: list[Generator], step: int, victim: int | None) -> float:
    """Have every generator play, and return their mean reward. The rank `victim` dies once."""
    calls = [each.play.call_one(step, rank == victim) for rank, each in enumerate(generators)]
    rewards = []
    for generator, call in zip(generators, calls, strict=True):
        try:
            rewards.append(call.get())
        except SupervisionError as error:
            print(error.failure.report())
            rewards.append(generator.play.call_one(step).get())
    return statistics.fmean(rewards)


def train(kill_at: int | None) -> list[float]:
    """Return the mean reward of each step."""
    host, rewards = this_host(), []
    with (
        host.spawn_procs() as replay_proc,
        host.spawn_procs() as learner_proc,
        host.spawn_procs({"gpus": GENERATORS}, restart=Restart(max_restarts=3)) as generator_procs,
    ):
        replay = replay_proc.spawn("replay", ReplayBuffer)
        learner = learner_proc.spawn("learner", Learner, replay)
        weights = learner.weights.call_one().get()
        mesh = generator_procs.spawn("generators", Generator, weights, replay)
        generators = [mesh.slice(gpus=rank) for rank in range(GENERATORS)]
        for step in range(STEPS):
            # A read is no snapshot, so the learner waits while the generators pull.
            rewards.append(generate(generators, step, victim=1 if step == kill_at else None))
            learner.learn.call_one().get()
            if step % 10 == 0:
                print(f"step {step}: reward {rewards[-1]:.2f}")
    return rewards


def main() -> None:
    """Train, and check that it helped."""
    rewards = train(KILL_AT)
    if rewards[-1] <= rewards[0]:
        sys.exit("error: the reward did not rise")
    print(f"The reward rose from {rewards[0]:.2f} to {rewards[-1]:.2f}.")


if __name__ == "__main__":
    main()
