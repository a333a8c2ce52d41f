import json
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

collect_ignore_glob = [] if find_spec("torch") and find_spec("transformers") else ["test_*.py"]

TINY = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256, "max_position_embeddings": 16,
}  # fmt: skip


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples" / "models"


@pytest.fixture
def plan_file(cli, tmp_path):
    """Save a plan for the pytorch target, of a factory or of a tiny Llama with some keys changed."""

    def save(ranks, fix, *flags, model=None, **keys):
        (tmp_path / "tiny.json").write_text(json.dumps(TINY | keys))
        cluster = ["--cluster", "dgx-h100", "--set", f"devices={ranks}", "--target", "pytorch"]
        batch = [] if "--global-batch" in flags else ["--global-batch", 2 * max(ranks, 2)]
        path = tmp_path / "plan.json"
        run = cli("estimate", model or tmp_path / "tiny.json", *cluster, *batch, "--fix", fix, *flags, "-o", path)
        assert run.status == 0, run.err
        return path

    return save


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def torchrun(port):
    def run(ranks, *arguments):
        launcher = ["-m", "torch.distributed.run", "--master_addr", "127.0.0.1", "--master_port", port]
        command = [sys.executable, *launcher, "--nproc_per_node", str(ranks), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)

    return run


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Threads that spin for each other crawl on a busy machine."""
    import torch

    torch.set_num_threads(1)
