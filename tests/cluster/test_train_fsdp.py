"""The FSDP example on two Slurm nodes: cancelled in mid-run, resumed, and checked against torch."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import WAIT, eventually
from support.slurm_cluster import cluster  # noqa: F401 (a fixture)

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_fsdp.py"
KILL_WAIT = 120  # The host agents exit by themselves, as soon as the run has saved.
PATIENCE = 5 * WAIT  # Each of five processes imports transformers.
OPTIONS = {"batch": 4, "length": 16, "lr": 0.02}


def save_tiny_llama(folder):
    """Write a model with random weights, and a tokenizer with a token for each byte."""
    import tokenizers
    import torch
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: token for token, each in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)


def losses_in(output):
    """The loss of each step, as it was printed."""
    return {int(step): loss for step, loss in re.findall(r"^step (\d+): loss (.+)$", output, re.M)}


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("llama"))
    return folder


def losses_in_one_process(example, model, text, steps):
    """Train as the example does, with no mesh, no sharding and no checkpoint."""
    import torch
    import transformers

    windows = example.read_windows(SimpleNamespace(model=model, text=text, **OPTIONS))
    llama = transformers.AutoModelForCausalLM.from_pretrained(model).train()
    optimizer, losses = torch.optim.AdamW(llama.parameters()), []
    for step in range(1, steps + 1):
        tokens = example.batch_at(step, windows, OPTIONS["batch"])
        loss = llama(tokens, labels=tokens).loss
        loss.backward()
        optimizer.param_groups[0]["lr"] = OPTIONS["lr"] * min(1, step / example.WARMUP_STEPS)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.timeout(4 * PATIENCE)
def test_a_cancelled_run_saves_and_the_next_goes_on_as_if_it_had_not_stopped(
    cluster,  # noqa: F811
    example,
    model,
    tmp_path,
):
    (tmp_path / "mesh.toml").write_text('[hosts.trainers]\nkind = "slurm"\nhosts = 2\n')
    (text := tmp_path / "verse.txt").write_text("Der Bär läuft über die Brücke.\n" * 20, "utf-8")
    options = {**OPTIONS, "model": model, "text": text, "job": "trainers", "ranks": 2, "tp": 2}

    def start(**more):
        flags = [f"--{name}={value}" for name, value in {**options, **more}.items()]
        command = ["env", "-C", tmp_path, sys.executable, EXAMPLE, "--save-every=1000000", *flags]
        return cluster.start(*command, env={"OMP_NUM_THREADS": "1"})

    cancelled = start(steps=1000000)
    eventually(lambda: "step 2:" in cancelled.stdout or cancelled.process.poll(), PATIENCE)
    cluster.ask("scancel", *cluster.queue())
    assert cancelled.wait(PATIENCE) == 1
    assert "again to resume" in cancelled.stderr, cancelled.stderr
    before = losses_in(cancelled.stdout)
    eventually(lambda: not cluster.ask("squeue", "-h"))

    steps = len(before) + 3
    resumed = start(steps=steps)
    assert resumed.wait(PATIENCE) == 0, resumed.stderr
    assert f"{{dp: 2, tp: 2}}, with {len(before)} steps done" in resumed.stdout
    assert [each.name for each in (tmp_path / "checkpoints").iterdir()] == [f"step-{steps}"]

    calm = start(steps=steps, checkpoints="calm")
    assert calm.wait(PATIENCE) == 0, calm.stderr
    losses = losses_in(calm.stdout)
    assert list(losses) == list(range(1, steps + 1))
    assert before | losses_in(resumed.stdout) == losses
    # Sums are taken in another order there, so only the first steps are close.
    alone = losses_in_one_process(example, model, text, 5)
    assert [float(losses[step]) for step in range(1, 6)] == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "No such file.*absent.txt"),
        (["--text", "short.txt"], "6 tokens of text are too few for --length 64"),
        (["--text", "latin.txt"], "latin.txt is not UTF-8"),
        (["--model", "other"], "other is a gpt2 model"),
        (["--checkpoints", "short.txt"], "File exists.*short.txt"),
    ],
)
def test_bad_input_is_refused(example, model, tmp_path, monkeypatch, arguments, message):
    (tmp_path / "short.txt").write_text("brief", "utf-8-sig")
    (tmp_path / "latin.txt").write_text("Bär", "latin-1")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train_fsdp.py", "--model", str(model), *arguments])
    with pytest.raises(SystemExit, match=message):
        example.main()
