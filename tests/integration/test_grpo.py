"""The GRPO example: its arithmetic, and a few steps of a tiny model through a killed generator."""

import math
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from mesh_client.calls.future import finished
from support import WAIT
from support.llamas import save_llama

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"
STEP = re.compile(r"^step (\d+): reward .*, gradient (.*), lag (\d+), drift (.*),", re.MULTILINE)


def save_tiny_llama(folder):
    """Write a model with random weights and so few words that it often guesses the answer."""
    import tokenizers

    words = {word: token for token, word in enumerate([*"0123456789", "?", "<end>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    save_llama(folder, tokenizer, "<end>", num_attention_heads=2, **sizes)


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def test_generators_sample_with_the_trainers_weights_through_a_kill(run, tmp_path, doctor):
    save_tiny_llama(model := tmp_path / "llama")
    options = "--steps 4 --kill-at 2 --generators 1 --samples 128 --lag 0 --lr 0.02"
    source = """
        import runpy
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """
    script = run(source, EXAMPLE, "--model", model, *options.split(), env={"HF_HUB_OFFLINE": "1"})
    assert script.wait(2.5 * WAIT) == 0
    assert re.search(r"restarting rank 0 of 'generators'.* killed by SIGKILL", script.stderr)
    assert "Traceback" not in script.stderr
    steps, gradients, lags, drifts = zip(*STEP.findall(script.stdout), strict=True)
    assert steps == ("1", "2", "3", "4") and set(lags) == {"0"}
    # Every step changes the weights, so a generator that missed one would drift.
    assert all(float(each) > 0 for each in gradients) and set(drifts) == {"0.0000"}
    # A slow machine can add findings of its own, such as a straggler.
    assert "rank 0 of 'generators' was killed by SIGKILL" in [each.summary for each in doctor()]


def test_the_loss_favours_better_completions_until_their_ratio_is_clipped(example):
    import torch

    advantages = example.Group(0, None, None, None, torch.tensor([1.0, 0.0])).advantages()
    assert advantages.tolist() == pytest.approx([0.5**0.5, -(0.5**0.5)], rel=1e-3)
    log_ratios = torch.tensor([[0, math.log(1.5), 0], [0, math.log(0.5), math.log(2)]])
    sampled = torch.tensor([[True, True, False], [False, True, True]])
    example.grpo_loss(log_ratios.requires_grad_(), torch.tensor([1.0, -1.0]), sampled).backward()
    assert log_ratios.grad.flatten().tolist() == pytest.approx([-0.25, 0, 0, 0, 0, 0.5])


def test_only_the_first_whole_number_is_rewarded(example):
    texts = [" 7.", " indeed 7", " 77", " 3 or 7", " seven"]
    assert [example.reward(text, 7) for text in texts] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(("lag", "oldest"), [(0, [0, 1, 2, 3]), (2, [0, 0, 0, 1])])
def test_the_buffer_orders_groups_no_further_ahead_than_the_lag(example, lag, oldest):
    pool = mock.Mock()
    pool.rollout.options().route = lambda *arguments: finished(arguments[-1])
    buffer = example.ReplayBuffer(pool, groups=2, samples=8, lag=lag)
    assert [buffer.take(version) for version in range(4)] == [[each] * 2 for each in oldest]
