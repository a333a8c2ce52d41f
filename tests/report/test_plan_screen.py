"""What the terminal says of a plan."""

import re

import pytest


def test_a_guessed_network_comes_first_only_where_it_is_used(cli):
    assert cli("estimate", "gpt2", "--cluster", "16xh100-sxm").out.startswith("Guessed: the network is tcp")
    assert "Guessed" not in cli("estimate", "gpt2", "--cluster", "8xh100-sxm").out
    assert "Guessed" not in cli("estimate", "gpt2", "--cluster", "dgx-h100", "--nodes", "2").out


def test_a_layout_that_does_not_fit_says_what_fills_the_memory(cli):
    out = cli("estimate", "llama-3.1-8b", "--cluster", "1xh100-sxm", "--target", "megatron").out
    parts = dict(re.findall(r"(\w+) ([\d.]+)", re.search("Made of (.*)", out)[1]))
    assert list(parts) == ["weights", "gradients", "optimizer", "activations", "rest"]
    assert float(parts["weights"]) == pytest.approx(2 * 8.03e9 / 2**30, abs=0.1)
    assert sum(map(float, parts.values())) == pytest.approx(float(re.search(r"Memory +([\d.]+)", out)[1]), abs=0.3)


def test_the_rates_of_one_gpu_agree_with_the_models_flops(cli):
    out = cli("estimate", "llama-3.1-8b", "--cluster", "dgx-h100", "--precision", "fp8", "--seq-len", "4096").out
    figures = re.search(r"([\d,]+) tokens/s and ([\d,]+) TFLOP/s a GPU; MFU .* of the 16-bit peak", out).groups()
    tokens_per_s, tflops = (float(each.replace(",", "")) for each in figures)
    token_flops = 6 * 7.505e9 + 6 * 32 * 4096 * 4096  # the matrices, and causal attention
    assert tflops == pytest.approx(tokens_per_s * token_flops / 1e12, rel=0.02)
