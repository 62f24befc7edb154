"""What `top`, `why`, `diff` and `plot` say of roles and modules, and what `fit` refuses."""

import base64
import gzip
import json
import re
import textwrap

import pytest
from conftest import PACKAGE, REPOSITORY

MIB = 1 << 20
MODELS = REPOSITORY / "tests/python/models.py"

# Each of the three blocks has 256 KiB of weights, and saves 1 MiB for the backward pass.
BLOCKS = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            block = lambda: nn.Sequential(nn.Linear(256, 256, bias=False), nn.Tanh())
            self.blocks = nn.Sequential(*(block() for _ in range(3)))

        def forward(self, x):
            return self.blocks(x)

    model = Model()
    optimizer = torch.optim.Adam(model.parameters())

    def train(rows=1024):
        optimizer.zero_grad()
        model(torch.ones(rows, 256)).sum().backward()
        optimizer.step()
"""


def rows(job, options):
    return {row["name"]: row for row in job.ask(f"top run {options}")["sites"]}


def text(job, line, code=0):
    done = job.execute("poolscope", *line.split(), code=code)
    return " ".join((done.stdout + done.stderr).split())


def test_modules_are_summed_by_path_and_a_kill_keeps_them(job, forker):
    source = """
    import os
    for step in range(3):
        model.register_forward_hook(lambda *_: os.kill(os.getpid(), 9) if step == 2 else None)
        train()
    """
    forker.record(job, BLOCKS + source, code=-9)
    assert job.traces()[0]["status"] == "killed"
    roles = rows(job, "--by role --at end")
    assert [roles[name]["bytes"] // 1024 for name in ("parameters", "optimizer")] == [768, 1536]
    assert (roles["activations"]["bytes"], roles["inputs"]["bytes"]) == (3 * MIB, MIB)
    largest = roles["parameters"]["tensors"][0]
    assert (largest["name"], largest["form"]) == ("blocks.*.0.weight", "float32[256, 256]")
    assert roles["activations"]["tensors"][0]["form"] == "float32[1024, 256]"

    summed = rows(job, "--by module --at end")
    assert summed["blocks.*.1"]["bytes"] == 3 * MIB and len(summed["blocks.*.1"]["layers"]) == 3
    each = rows(job, "--by module --at end --depth 2 --each-layer")["blocks.1"]["roles"]
    assert (each["activations_bytes"], each["parameters_bytes"]) == (MIB, MIB // 4)
    assert "activations" in job.ask("why run")["roles"]["advice"][0]["text"]


def test_parameters_that_are_mapped_from_a_file_count(job, forker):
    source = """
    torch.save(model.state_dict(), "weights.pt")
    model.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
    optimizer = torch.optim.Adam(model.parameters())
    train()
    train()
    """
    forker.record(job, BLOCKS + source)
    roles = job.ask("top run --by role --pool cpu")["roles"]
    assert (roles["parameters_bytes"], roles["mapped_bytes"]) == (768 << 10, 768 << 10)


def test_the_allocators_padding_is_in_no_role(job, forker):
    source = """
        import torch
        # The weight gets a whole segment of 12 MiB, whose tail is too short to be split off.
        model = torch.nn.Linear(2900, 1000, bias=False).cuda()
        model(torch.ones(1, 2900, device="cuda"))
    """
    forker.record(job, source)
    found = job.ask("top run --by role --pool gpu:0")
    roles = found["roles"]
    assert (roles["parameters_bytes"], roles["padding_bytes"]) == (11_600_000, 982_912)
    assert sum(row["bytes"] for row in found["sites"]) == found["allocated_bytes"]


def test_the_tensors_of_a_flat_buffer_go_to_their_own_modules(job, forker):
    source = """
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    train()
    """
    forker.record(job, BLOCKS + source)
    modules = rows(job, "--by module --depth 2 --each-layer")
    assert [modules[f"blocks.{n}"]["roles"]["parameters_bytes"] for n in range(3)] == [MIB // 4] * 3


def test_a_tensor_that_is_kept_with_its_graph_is_named(job, forker):
    source = """
    kept = []
    for _ in range(8):
        train(16)
        kept.append(model(torch.ones(1024, 256)).mean())
    """
    forker.record(job, BLOCKS + source)
    advice = job.ask("top run --by role --at peak")["advice"][0]
    assert advice["kind"] == "kept" and "kept with its graph" in advice["text"]
    assert 7 * 3 * MIB <= advice["saved_bytes"] <= 8 * 4 * MIB + 1024
    assert "kept with its graph" in text(job, "why run")


def test_hoarded_results_are_in_eval_and_outside_the_last_step(job, forker):
    source = """
    train(16)
    train(16)
    with torch.no_grad():
        kept = [model(torch.ones(1024, 256)) for _ in range(20)]
    """
    forker.record(job, BLOCKS + source)
    peaks = {own["path"]: own["peak_allocated_bytes"] for own in job.pools()["cpu"]["phases"]}
    assert peaks["eval"] > 20 * MIB and peaks["forward"] < 4 * MIB
    assert job.ask("top run --at step:1")["allocated_bytes"] < 5 * MIB
    advice = job.ask("top run --by role")["advice"][0]
    assert advice["kind"] == "kept" and "earlier batches" in advice["text"]
    assert advice["saved_bytes"] == pytest.approx(20 * MIB, abs=MIB)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_an_evaluation_that_hoards_between_epochs_is_named(job, forker, has_gradients):
    source = f"""
    for _ in range(2):
        for _ in range(5):
            train(16)
        with torch.set_grad_enabled({has_gradients}):
            kept = [model(torch.ones(1024, 256)) for _ in range(20)]
        del kept
        model(torch.ones(1, 256))
    train(16)
    """
    forker.record(job, BLOCKS + source)
    advice = job.ask("top run --by role")["advice"][0]
    assert advice["kind"] == "kept" and advice["saved_bytes"] >= 18 * MIB


def test_sparse_gradients_are_gradients(job, forker):
    source = """
        import torch
        model = torch.nn.Embedding(4096, 256, sparse=True)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            (model(torch.arange(1024)) * 2).sum().backward()
            optimizer.step()
    """
    forker.record(job, source)
    roles = job.ask("top run --by role --at phase:optimizer")["roles"]
    assert roles["gradients_bytes"] == pytest.approx(MIB, rel=0.01)


def test_fit_waits_for_an_optimizer_that_steps_seldom(job, cpu):
    source = """
    import sys
    critic = nn.Linear(256, 1)
    other = torch.optim.SGD(critic.parameters())
    while True:
        for _ in range(5):
            critic(torch.ones(int(sys.argv[1]), 256)).sum().backward()
            other.step()
        train(512 * int(sys.argv[1]))
    """
    job.write(BLOCKS + source)
    fit = "poolscope fit --vary batch --values 2,3 --at 100 --json --"
    found = json.loads(job.execute(*fit.split(), cpu, "job.py", "{batch}").stdout)
    assert found["predictions"][0]["roles"]["activations_bytes"] >= 100 * MIB


def test_diff_plot_and_the_page_show_roles(job, forker):
    for directory, size in [("small", 1024), ("run", 2048)]:
        forker.record(job, BLOCKS + f"\n    train({size})\n    train({size})", directory)
    roles = job.ask("diff small run")["roles"]
    assert roles["after"]["activations_bytes"] == 2 * roles["before"]["activations_bytes"] > 0
    assert roles["after"]["parameters_bytes"] == roles["before"]["parameters_bytes"] == 768 << 10
    assert "Tensors by role" in text(job, "diff small run")
    text(job, "plot run --by role -o roles.svg")
    assert "parameters 768 KiB" in (job.path / "roles.svg").read_text()
    text(job, "report run --pool cpu -o page.html")
    packed = re.findall(r'id="data-\d+-\d+">([^<]*)', (job.path / "page.html").read_text())
    views = [json.loads(gzip.decompress(base64.b64decode(own))) for own in packed]
    (section,) = (own for view in views for own in view["sections"] if own["id"] == "roles")
    parts = {part.get("title"): part for part in section["parts"]}
    assert max(dict(parts["Tensors by role"]["bands"])["activations"]) == 6 * MIB
    assert "blocks.*.0 (3 layers)" in [row[-1] for row in parts["Tensors by module"]["rows"]]


def test_the_roles_of_a_snapshot_are_inferred(job, forker):
    counted = {}
    for batch in (2, 3, 48):
        options = ["--device=cuda", f"--batch={batch}", f"--snapshot={batch}.pickle"]
        code, output = forker.run(job, MODELS, "transformer", *options)
        assert code == 0, output
        counted = json.loads(output.splitlines()[-1])
    roles = job.ask("top 48.pickle --by role --at end")["roles"]
    for role in ("parameters", "gradients", "optimizer"):
        assert roles[f"{role}_bytes"] == pytest.approx(counted[role], rel=0.01), role
    assert roles["inferred"] and "The roles are inferred" in text(job, "top 48.pickle --by role")
    fit = job.ask("fit 2.pickle 3.pickle --vary batch --values 2,3 --at 48")["predictions"][0]
    assert fit["peak_allocated_bytes"] == pytest.approx(counted["peak_allocated_bytes"], rel=0.02)


def test_fit_bears_a_few_differences_and_refuses_another_job(job, forker):
    def record(batch, source="", directory=None):
        steps = f"\n    for _ in range(3):\n        train({batch * 512})"
        forker.record(job, BLOCKS + source + steps, directory or f"b{batch}", labels={"n": batch})

    record(2)
    record(3, "\n    [torch.ones(size) for size in (5, 70, 900)]")
    record(4)
    record(5)
    fit = job.ask("fit b2 b3 b4 b5 --vary n --at 5")
    assert fit["check"]["value"] == 5 and fit["from_cpu"]
    assert fit["check"]["predicted_bytes"] == fit["check"]["recorded_bytes"]
    assert "leaves out the workspaces" in text(job, "fit b2 b3 --vary n")

    other = """
    model = nn.Sequential(nn.Linear(256, 768), nn.LayerNorm(768), nn.GELU(), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    """
    record(3, other.rstrip(), "other")
    assert "do not match" in text(job, "fit b2 other --vary n", code=2)
    assert "--label batch=N" in text(job, "fit b2 b3 --vary batch", code=2)
    assert "two runs or more" in text(job, "fit b2 b2 --vary n", code=2)


def test_one_command_records_the_small_runs(job, cpu):
    job.write(BLOCKS + "\n    while True:\n        train(512 * int(__import__('sys').argv[1]))")
    program = f"""
        import poolscope
        command = [{str(cpu)!r}, "job.py", "{{batch}}"]
        fit = poolscope.fit(vary="batch", values=[2, 3], capacity="1GiB", at=100, command=command)
        print(fit["predictions"][0]["roles"]["parameters_bytes"], len(fit["runs"]), fit)
    """
    job.env["PYTHONPATH"] = str(PACKAGE)
    printed = job.execute(cpu, "-c", textwrap.dedent(program)).stdout
    assert re.match(rf"{768 << 10} 2 The largest batch that fits in 1.00 GiB is \d{{3}}\.", printed)
    assert job.ask("summary poolscope-fit-1/3")["traces"][0]["steps"] == 3
