"""Fine-tune a Hugging Face language model under FSDP2 and tensor parallelism.

If a rank dies, or a host of a job that has spares, it goes on from a copy of its state in memory.
When it is preempted it saves a checkpoint. Run it again, on any number of ranks, and it resumes.
"""

import argparse
import contextlib
import logging
import shutil
import signal
import statistics
import sys
import threading
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mesh_client import (
    Actor,
    HostMesh,
    ProcMesh,
    Restart,
    StoppedError,
    SupervisionError,
    endpoint,
    per_rank,
    this_host,
)
from mesh_client.job import hosts_from_config
from mesh_client.spmd import device_mesh
from mesh_client.store import StateStore, VersionGoneError

MODEL_TYPES = ("llama", "mistral", "qwen2")  # Their layers have the names that `shard` uses.
WARMUP_STEPS = 10
CHECKPOINT_VERSION = 1


def shard(model: transformers.PreTrainedModel, mesh: DeviceMesh) -> None:
    """Split each layer's matrices along "tp", and then every parameter along "dp"."""
    columns, rows = ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]
    if model.config.num_key_value_heads % mesh["tp"].size() == 0:  # A rank needs whole heads.
        columns += ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
        rows += ["self_attn.o_proj"]
    plan = dict.fromkeys(columns, ColwiseParallel()) | dict.fromkeys(rows, RowwiseParallel())
    compute = torch.bfloat16 if mesh.device_type == "cuda" else torch.float32
    precision = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        if mesh["tp"].size() > 1:
            parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"], mp_policy=precision)
    fully_shard(model, mesh=mesh["dp"], mp_policy=precision)


class Trainer(Actor):
    """One rank. It holds a shard of the model and of the optimizer's state."""

    def __init__(self, model_name: str, checkpoints: Path, store: StateStore) -> None:
        self.mesh, self.checkpoints, self.store = device_mesh(), checkpoints, store
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model_name, dtype=torch.float32
        ).train()
        shard(self.model, self.mesh)
        # `foreach` would batch parameters that are split along "tp" with ones that are not.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=False)
        self.saved, self.publishing = self._last_saved_step(), None
        self.done = self._resume()

    @endpoint
    def progress(self) -> int:
        """Return how many steps are done."""
        return self.done

    @endpoint
    def step(self, step: int, tokens: Tensor, lr: float, publish: bool) -> float | None:
        """Train on this rank's part of a batch and return its loss. Out of turn, return None."""
        if step != self.done + 1:  # The ranks were replaced between two calls.
            return None
        torch.manual_seed(step * self.mesh["dp"].size() + self.mesh["dp"].get_local_rank())
        tokens = tokens.to(self.mesh.device_type)
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.param_groups[0]["lr"] = lr
        if self.publishing:  # The last state was being copied until now, and may not change.
            self.publishing.get()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.done = step
        if publish:
            self.publishing = self.store.publish(self._state(), version=step)
        return loss.item()

    @endpoint
    def save(self) -> int:
        """Write a checkpoint, each rank its own shards, and return its step. Remove older ones."""
        if self.done > self.saved:
            dcp.save(self._state(), checkpoint_id=self.checkpoints / f"step-{self.done}")
            self.saved = self.done
            for earlier in self._saved_steps()[:-1] if dist.get_rank() == 0 else ():
                shutil.rmtree(self.checkpoints / f"step-{earlier}")
        return self.saved

    def __cleanup__(self, error: BaseException | None) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def _resume(self) -> int:
        """Load the state from memory, or else from the last checkpoint. Return its step."""
        state, step = self._state(), None
        with contextlib.suppress(VersionGoneError):  # Every host that had a copy was lost.
            step = self.store.restore(state).get()
        if step is None and (step := self.saved):
            dcp.load(state, checkpoint_id=self.checkpoints / f"step-{step}")
            if state["version"] != CHECKPOINT_VERSION:
                raise RuntimeError(f"{self.checkpoints} has the unknown version {state['version']}")
        if step:
            parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(self.model, self.optimizer, **parts)
        else:
            self.optimizer.state.clear()  # `_state` has filled it, by a step that must not count.
        return step

    def _last_saved_step(self) -> int:
        steps = [0] * dist.get_world_size()
        dist.all_gather_object(steps, max(self._saved_steps(), default=0))
        if len(set(steps)) > 1:
            raise RuntimeError(f"{self.checkpoints} must be on a file system that the hosts share")
        return steps[0]

    def _state(self) -> dict:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"version": CHECKPOINT_VERSION, "model": model, "optimizer": optimizer}

    def _saved_steps(self) -> list[int]:
        """The steps of the whole checkpoints. torch writes `.metadata` last."""
        whole = self.checkpoints.glob("step-*/.metadata")
        numbers = (file.parent.name.removeprefix("step-") for file in whole)
        return sorted(int(number) for number in numbers if number.isdecimal())


def watch_for_preemption(procs: ProcMesh) -> threading.Event:
    """Return an event that is set when this script, or a host of `procs`, is told to end."""
    preempted, events = threading.Event(), procs.monitor().get()

    def on_signal(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Ctrl-C now ends it at once.
        preempted.set()

    def watch_hosts() -> None:
        if any(event.kind == "draining" for event in events):
            preempted.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    threading.Thread(target=watch_hosts, daemon=True).start()
    return preempted


def batch_at(step: int, windows: Tensor, size: int) -> Tensor:
    """Return a step's batch. It depends on nothing else, so a resumed run gets the same one."""
    generator = torch.Generator().manual_seed(step)
    return windows[torch.randint(len(windows), (size,), generator=generator)]


def run_steps(
    trainers: Trainer, windows: Tensor, options: argparse.Namespace, preempted: threading.Event
) -> bool:
    """Train from where the trainers are. Return False if they were replaced, and went back."""
    done = trainers.progress.call().get().item(dp=0, tp=0)
    print(f"Training {options.model} on {trainers.extent}, with {done} steps done.", flush=True)
    for step in range(done + 1, options.steps + 1):
        parts = per_rank(batch_at(step, windows, options.batch).chunk(trainers.size("dp")), "dp")
        lr, publish = options.lr * min(1, step / WARMUP_STEPS), step % options.publish_every == 0
        if None in (losses := trainers.step.call(step, parts, lr, publish).get().values()):
            return False
        print(f"step {step}: loss {statistics.fmean(losses):.6f}", flush=True)
        if preempted.is_set() and step < options.steps:
            save(trainers, options)
            sys.exit("Stopped early. Run the same command again to resume.")
        if step % options.save_every == 0 and step < options.steps:
            save(trainers, options)
    return save(trainers, options) >= options.steps


def save(trainers: Trainer, options: argparse.Namespace) -> int:
    """Have the trainers write a checkpoint, and return its step."""
    step = trainers.save.call().get().item(dp=0, tp=0)
    print(f"Saved step {step} in {options.checkpoints}.", flush=True)
    return step


def train(procs: ProcMesh, windows: Tensor, options: argparse.Namespace) -> None:
    """Train on a {dp, tp} mesh until the last step, or until the job is preempted."""
    store = StateStore("state", copies=2 if options.job else 1, keep=1)
    trainers = procs.spawn("trainers", Trainer, options.model, options.checkpoints, store)
    preempted, is_finished = watch_for_preemption(procs), False
    while not is_finished:
        try:
            is_finished = run_steps(trainers, windows, options, preempted)
        except StoppedError:
            raise
        except SupervisionError:
            pass  # The ranks are being replaced. If they cannot be, the failure ends the script.


def read_windows(options: argparse.Namespace) -> Tensor:
    """Return every run of `--length` + 1 tokens in the text, one in each row."""
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except UnicodeDecodeError as error:
        raise ValueError(f"{options.text} is not UTF-8: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= options.length:
        raise ValueError(f"{len(tokens)} tokens of text are too few for --length {options.length}")
    return tokens.unfold(0, options.length + 1, 1)


def start_procs(hosts: HostMesh, options: argparse.Namespace) -> ProcMesh:
    """Start a proc on each GPU, and view them as {dp, tp}, with each "tp" group on one host."""
    gpus = min(host.gpus for host in hosts.resources().get().values())
    ranks = options.ranks or gpus or 2
    if ranks % options.tp:
        raise ValueError(f"--tp {options.tp} does not divide the {ranks} ranks of a host")
    if options.batch % (dp := len(hosts) * ranks // options.tp):
        raise ValueError(f"--batch {options.batch} cannot be divided among {dp} replicas")
    procs = hosts.spawn_procs(
        {"gpus": ranks},
        devices="free" if gpus else None,
        preload=["transformers", "mesh_client.store"],
        restart=Restart(max_restarts=5, within=600, scope="mesh"),
    )
    procs.logging_option(level=logging.WARNING).get()  # Or each rank would log its HTTP requests.
    return procs.flatten("rank").split(rank=("dp", "tp"), tp=options.tp)


def parse_options() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--text", type=Path, metavar="FILE", help="UTF-8; default: Python's help topics")
    add("--job", metavar="NAME", help="hosts in mesh.toml; default: this machine")
    add("--ranks", type=int, help="on each host; default: one for each GPU, or else 2")
    add("--tp", type=int, default=1, help="ranks that share each layer; default: %(default)s")
    add("--steps", type=int, default=100, help="default: %(default)s")
    add("--batch", type=int, default=16, help="sequences, of all ranks; default: %(default)s")
    add("--length", type=int, default=64, help="tokens in a sequence; default: %(default)s")
    add("--lr", type=float, default=5e-5, help="default: %(default)s")
    add("--save-every", type=int, default=50, metavar="STEPS", help="default: %(default)s")
    add("--publish-every", type=int, default=1, metavar="STEPS", help="to memory; default: 1")
    add("--checkpoints", type=Path, default="checkpoints", help="default: %(default)s")
    options = parser.parse_args()
    for name in ("ranks", "tp", "steps", "batch", "length", "lr", "save_every", "publish_every"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {value}")
    options.checkpoints = options.checkpoints.absolute()
    return options


def main() -> None:
    """Check the input, get the hosts and train."""
    options = parse_options()
    try:
        if (
            kind := transformers.AutoConfig.from_pretrained(options.model).model_type
        ) not in MODEL_TYPES:
            raise ValueError(f"{options.model} is a {kind} model, not one of {MODEL_TYPES}")
        windows = read_windows(options)
        options.checkpoints.mkdir(parents=True, exist_ok=True)
        procs = start_procs(hosts_from_config(options.job) if options.job else this_host(), options)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    with procs:
        train(procs, windows, options)


if __name__ == "__main__":
    main()
