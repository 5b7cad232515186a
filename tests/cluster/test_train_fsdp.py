"""The FSDP example loses a host, is preempted and resumed, and is checked against torch."""

import contextlib
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from support import WAIT, eventually
from support.llamas import save_llama

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_fsdp.py"
PATIENCE = 5 * WAIT  # Each host's template imports transformers.
OPTIONS = {"batch": 4, "length": 16, "lr": 0.02}
# The three runs share a script and its hosts, so that transformers is imported only once for each.
THREE_RUNS = f"""
    import functools, runpy
    import mesh_client.job
    from mesh_client.store import StateStore

    def watch(store):
        store.pin(min_version=3).get().release()
        say("a copy is safe")

    def make_and_watch(store, *args, **kwargs):
        StateStore.__init__ = make
        make(store, *args, **kwargs)
        threading.Thread(target=watch, args=[store], daemon=True).start()

    def train(*flags):
        sys.argv += flags
        say("=====")
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")

    make, StateStore.__init__ = StateStore.__init__, make_and_watch
    mesh_client.job.hosts_from_config = functools.cache(mesh_client.job.hosts_from_config)
    try:
        train("--steps=1000000")
    except SystemExit as ending:
        say(ending)
    train(f"--steps={{input()}}")
    train("--checkpoints=calm")

    hosts = mesh_client.job.hosts_from_config("farm").select([0])
    fresh = hosts.spawn_procs(preload=["transformers", "mesh_client.store"]).spawn("fresh", Runner)
    lazy = ["transformers.modeling_utils", "torch._dynamo", "torch.distributed.fsdp"]
    assert fresh.run.call_one(lambda: set(lazy) - set(sys.modules)).get() == set()
"""


def save_tiny_llama(folder):
    """Write a model with random weights, and a tokenizer with a token for each byte."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: token for token, each in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    save_llama(folder, tokenizer, num_attention_heads=4, num_key_value_heads=2, **sizes)


def losses_in(output):
    """Each step and its loss, as they were printed."""
    return [(int(at), loss) for at, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)]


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


def kill_a_trainers_host(script):
    """Kill a host agent that has trainers, and its procs. Its templates then remove its sockets."""
    agents = [each for each in script.children() if "--until-eof" in each.cmdline()]
    hosts = [[each, *(p for t in each.children() for p in t.children())] for each in agents]
    for process in max(hosts, key=len):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.timeout(4 * PATIENCE)
def test_a_run_that_loses_a_host_and_is_then_preempted_gives_the_losses_of_a_calm_one(
    run, example, model, tmp_path, doctor
):
    (tmp_path / "mesh.toml").write_text('[hosts.farm]\nkind = "process"\nhosts = 2\nspares = 1\n')
    (text := tmp_path / "verse.txt").write_text("Der Bär läuft über die Brücke.\n" * 20, "utf-8")
    options = {**OPTIONS, "model": model, "text": text, "job": "farm", "ranks": 2, "tp": 2}
    flags = [f"--{name}={value}" for name, value in options.items()]
    script = run(THREE_RUNS, "--save-every=1000000", *flags, env={"OMP_NUM_THREADS": "1"})

    def reach(pattern):
        def has_come():
            return re.search(pattern, script.stdout, re.DOTALL)

        eventually(lambda: has_come() or script.process.poll() is not None, PATIENCE)
        assert has_come(), script.stderr

    reach("a copy is safe")
    kill_a_trainers_host(script)
    reach("steps done.*steps done.*loss.*loss")
    assert not list((checkpoints := script.directory / "checkpoints").iterdir())
    script.process.terminate()
    reach("again to resume")
    script.enter(steps := losses_in(script.stdout)[-1][0] + 3)
    assert script.wait(PATIENCE) == 0, script.stderr

    _, disturbed, resumed, calm = script.stdout.split("=====")
    assert "its host was lost" in script.stderr
    # A slow machine can add findings of its own, such as a straggler.
    assert any(each.kind == "failure" and "host was lost" in each.summary for each in doctor())
    assert disturbed.count("with 0 steps done") == 1
    assert f"{{dp: 2, tp: 2}}, with {steps - 3} steps done" in resumed
    assert [each.name for each in checkpoints.iterdir()] == [f"step-{steps}"]
    losses = dict(losses_in(calm))
    assert list(losses) == list(range(1, steps + 1))
    assert set(losses_in(disturbed + resumed)) == losses.items()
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
