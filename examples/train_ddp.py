"""Train a small character-level transformer with DDP, on a mesh of actors."""

import argparse
import os
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from mesh_client import Actor, HostMesh, attach_to_workers, current_rank, endpoint, this_host
from mesh_client.job import hosts_from_config
from mesh_client.spmd import setup_torch_elastic_env

CONTEXT, WIDTH, HEADS, LAYERS = 48, 96, 4, 2
BATCH, PEAK_LR = 16, 5e-3
CHECKPOINT_VERSION = 1

Weights = dict[str, Tensor]


class CharModel(nn.Module):
    """Predicts each character from those before it."""

    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (batch, time) tokens to (batch, time, alphabet) logits."""
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.characters(tokens) + self.positions.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


class Trainer(Actor):
    """One rank. It draws its own batches, and DDP averages the ranks' gradients."""

    def __init__(self, tokens: Tensor, alphabet_size: int, backend: str) -> None:
        device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
        dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
        torch.manual_seed(current_rank().rank)
        self.windows = tokens.to(device).unfold(0, CONTEXT + 1, 1)
        self.model = nn.parallel.DistributedDataParallel(CharModel(alphabet_size).to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    @endpoint
    def step(self, lr: float) -> float:
        """Train on one batch, and return its loss."""
        batch = self.windows[torch.randint(len(self.windows), (BATCH,))]
        loss = nn.functional.cross_entropy(self.model(batch[:, :-1]).mT, batch[:, 1:])
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        return loss.item()

    @endpoint
    def finish(self) -> Weights:
        """Leave the process group, and return this rank's weights."""
        dist.destroy_process_group()
        return {name: value.cpu() for name, value in self.model.module.state_dict().items()}


class Surveyor(Actor):
    """Looks at a host, whose devices may differ from the controller's."""

    @endpoint
    def count_gpus(self) -> int:
        """Return the number of CUDA devices."""
        return torch.cuda.device_count()


def train(
    hosts: HostMesh, tokens: Tensor, alphabet_size: int, ranks: int, steps: int
) -> list[Weights]:
    """Train on `ranks` processes of each host, and return the weights of each."""
    with hosts.spawn_procs({"gpus": ranks}) as procs:
        gpus = procs.spawn("surveyors", Surveyor).count_gpus.call().get().values()
        backend = "nccl" if min(gpus) >= ranks else "gloo"
        print(f"Training on {len(tokens):,} characters with {len(gpus)} ranks over {backend}.")
        setup_torch_elastic_env(procs)
        trainers = procs.spawn("trainers", Trainer, tokens, alphabet_size, backend)
        losses = []
        for step in (progress := tqdm(range(steps), unit="step")):
            by_rank = trainers.step.call(lr=PEAK_LR * (1 - step / steps)).get()
            losses.append(statistics.fmean(by_rank.values()))
            progress.set_postfix(loss=f"{statistics.fmean(losses[-10:]):.3f}", refresh=False)
        print(f"The loss went from {losses[0]:.3f} to {statistics.fmean(losses[-10:]):.3f}.")
        return list(trainers.finish.call().get().values())


def agreed(by_rank: list[Weights]) -> Weights:
    """Return the weights, which must be the same on every rank, bit for bit."""
    for rank, weights in enumerate(by_rank):
        if unequal := [name for name in weights if not weights[name].equal(by_rank[0][name])]:
            sys.exit(f"error: ranks 0 and {rank} disagree on {', '.join(unequal)}")
    print(f"The weights of all {len(by_rank)} ranks agree.")
    return by_rank[0]


def save(path: Path, alphabet: str, weights: Weights) -> None:
    """Write a checkpoint. If that is interrupted, the previous one stays whole."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        torch.save({"version": CHECKPOINT_VERSION, "alphabet": alphabet, "weights": weights}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    print(f"Saved {path}.")


def sample(alphabet: str, weights: Weights, prompt: str, length: int = 300) -> str:
    """Return the prompt with `length` more characters from the model."""
    model = CharModel(len(alphabet)).requires_grad_(False)
    model.load_state_dict(weights)
    tokens = [alphabet.index(character) for character in prompt]
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.7).softmax(0), 1)))
    return "".join(alphabet[token] for token in tokens)


def read_text(path: str) -> str:
    """Return the contents of a UTF-8 file that is long enough to train on."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8: {error}") from error
    if len(text) <= CONTEXT:
        raise argparse.ArgumentTypeError(
            f"{path} has {len(text)} characters, and training needs at least {CONTEXT + 1}"
        )
    return text


def positive(text: str) -> int:
    """Parse an integer that is at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parse_options() -> argparse.Namespace:
    """Parse the command line, and fail now if the checkpoint could not be saved later."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=read_text, metavar="FILE", help="UTF-8; default: Python's help topics")
    add("--ranks", type=positive, default=2, help="on each host; default: %(default)s")
    add("--hosts", nargs="+", metavar="ADDR", help="`mesh host` agents; default: this machine")
    add("--credentials", metavar="DIR", help="the hosts' own, made by `mesh credentials`")
    add("--job", metavar="NAME", help="hosts in mesh.toml, which the next run can use again")
    add("--steps", type=positive, default=1000, help="default: %(default)s")
    add("--checkpoint", type=Path, default="train_ddp.pt", help="default: %(default)s")
    options = parser.parse_args()
    if options.credentials and not options.hosts:
        parser.error("--credentials needs --hosts")
    if options.job and options.hosts:
        parser.error("give either --job or --hosts")
    folder = options.checkpoint.parent
    if options.checkpoint.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        parser.error(f"--checkpoint {options.checkpoint} is not a file in a writable directory")
    return options


def reach(options: argparse.Namespace) -> HostMesh:
    """Return the hosts of --job or --hosts once all have answered, or exit saying why not."""
    try:
        if options.job:
            hosts = hosts_from_config(options.job)
        else:
            hosts = attach_to_workers(workers=options.hosts, ca=options.credentials)
        hosts.initialized.get()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    return hosts


def main() -> None:
    """Train, check, save and sample."""
    options = parse_options()
    text = options.text or "\n".join(topics.values())
    alphabet = "".join(sorted(set(text)))
    token_of = {character: token for token, character in enumerate(alphabet)}
    tokens = torch.tensor([token_of[character] for character in text])
    hosts = reach(options) if options.job or options.hosts else this_host()
    weights = agreed(train(hosts, tokens, len(alphabet), options.ranks, options.steps))
    save(options.checkpoint, alphabet, weights)
    print(f"A sample:\n\n{sample(alphabet, weights, prompt=text[:8])}")


if __name__ == "__main__":
    main()
