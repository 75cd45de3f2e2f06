"""Nothing mistakes a GPU's memory for the host's, as a stand-in for that memory sees it."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import meshtwin as ttnn
from checkpoints import lively, report, save
from decoding import indices
from examples import declarations
from gpu_memory import GPU, standing_in
from helpers import ROW_MAJOR, printed_by, put
from ideals import all_values, first_trial, same
from meshtwin.bench.machine import HostPeaks

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
OPS = declarations(any_ring=True)
# Between them, they use every kind of kernel.
QUICK = ["add", "conv2d", "embedding", "matmul", "sparse_matmul", "topk", "transformer.scaled_dot_product_attention"]


@pytest.fixture
def counts():
    with standing_in() as counts, ttnn.backend("cuda"):
        yield counts


def test_the_stand_in_refuses_what_a_gpu_does(counts):
    here, there = torch.arange(3), torch.arange(3, device="cuda")
    for mistake in (there[1:].numpy, lambda: there * 2 + here, lambda: here[there], lambda: torch.cat([here, there])):
        with pytest.raises(AssertionError):
            mistake()
    assert (there[here] + here.to(GPU)).cpu().numpy().tolist() == [0, 2, 4]
    assert counts["uploads"] == counts["waits"] == 1


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in OPS])
def test_an_op_and_its_trace(open_mesh, name):
    trial = first_trial(OPS[name], open_mesh)
    mesh = trial.mesh
    trial.refill(1)
    expected = all_values(trial.run())
    with standing_in() as counts, ttnn.backend("cuda"):
        trial.refill(1)
        assert same(all_values(trial.run()), expected)
        trace = ttnn.begin_trace_capture(mesh)
        traced = trial.run()
        ttnn.end_trace_capture(mesh, trace)
        for seed in (2, 3, 2, 1):
            trial.refill(seed)
            counts.clear()
            ttnn.execute_trace(mesh, trace, blocking=False)
        assert not any(counts.values())
        assert same(all_values(traced), expected)


def test_closing_a_mesh_reports_what_nobody_waited_for(counts):
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 2))
    chip = mesh.create_submesh(ttnn.MeshShape(1, 1))
    ttnn.embedding(indices(chip, [[9]], ttnn.uint32), put(chip, torch.ones(9, 32), layout=ROW_MAJOR))
    with pytest.raises(ttnn.Refusal, match="index 9"):
        ttnn.close_mesh_device(mesh)
    with pytest.raises(ttnn.Refusal, match="closed"):
        ttnn.synchronize_device(mesh)


@pytest.fixture
def pytorch_finds_it():
    answers = {"is_available": lambda: True, "mem_get_info": lambda: (1 << 40,) * 2, "get_device_name": lambda _: "GPU"}
    with standing_in(), mock.patch.multiple(torch.cuda, **answers):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_the_commands_of_a_model(tmp_path, pytorch_finds_it, family):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if family == "gpt_oss" else {}
    folder = save(lively(family, max_position_embeddings=1024, **experts), tmp_path / "model")
    scoring, on_gpu = (folder, "--mesh", "1x2", "--max-tokens", 40), ("--backend", "cuda")
    prompt = folder, "Hello", "--mesh", "1x2", "--max-new-tokens", 6
    assert printed_by("generate", *prompt, *on_gpu) == printed_by("generate", *prompt)
    scores = (tree_leaves(report("eval", *scoring, *each)["results"]) for each in (on_gpu, ()))
    ours, hosts = ([x for x in each if isinstance(x, float)] for each in scores)
    assert ours == pytest.approx(hosts, rel=1e-3, abs=1e-5)  # float32 adds its gradients in another order
    printed_by("tune", *scoring, *on_gpu, "--max-kl", 1, "-o", tmp_path / "plan.json")
    if experts:  # transformers' own experts ask about the card itself
        return
    with mock.patch("meshtwin.cli.bench.measure_machine", return_value=HostPeaks("GPU", 1, 1, 1)):
        timed = printed_by("bench", "64x64", "--rows=1", "--repeats=1", "--mesh=1x1", "--model", folder, *on_gpu)
    assert "a token" in timed
