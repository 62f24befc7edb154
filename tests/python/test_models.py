"""Roles and `fit` on whole models, against what PyTorch itself counts.

By default each claim is tested on a few models. With POOLSCOPE_TEST_MODELS=all it is tested on
every model and device. That includes distilgpt2 under Trainer, which needs `transformers` and
`accelerate` on PYTHONPATH. `pytest -s` shows the errors that were measured.
"""

import json
import math
import os
from pathlib import Path

import pytest
from conftest import Forker

HERE = Path(__file__).parent
MIB = 1 << 20
IS_STUDY = os.environ.get("POOLSCOPE_TEST_MODELS") == "all"
SMALL = ["transformer", "convolutional", "recurrent"]


def cases(*usual, devices=("cpu", "cuda")):
    every = [(model, device) for model in [*SMALL, "distilgpt2"] for device in devices]
    return pytest.mark.parametrize(("model", "device"), every if IS_STUDY else usual)


@pytest.fixture(scope="session")
def finetuner():
    with Forker("finetune") as own:
        yield own


class Trainer:
    """Runs one model on one device."""

    def __init__(self, forker, job, model, device):
        script = [HERE / "finetune.py"] if model == "distilgpt2" else [HERE / "models.py", model]
        self.forker, self.job, self.command = forker, job, [*script, "--device", device]
        self.name, self.pool = f"{model} on {device}", "cpu" if device == "cpu" else "gpu:0"
        # With two GPUs, Trainer runs the model on threads that the witness's hooks do not reach.
        job.env |= {"FAKE_CUDA_MIB": "81920", "CUDA_VISIBLE_DEVICES": "0"}

    def run(self, record=None, exact=False, **sizes):
        """What PyTorch counted, or None if the GPU's memory ran out."""
        options = [f"--{name}={value}" for name, value in sizes.items()]
        code, output = self.forker.run(
            self.job, *self.command, *options, record=record, exact=exact, labels=sizes
        )
        if code and "torch.OutOfMemoryError" in output:
            return None
        assert code == 0, output
        return json.loads(output.splitlines()[-1])

    def peak(self, **sizes):
        """By PyTorch's own total, which on the CPU only a recording shows."""
        if self.pool != "cpu":
            return self.run(**sizes)["peak_allocated_bytes"]
        name = "large-{batch}-{length}".format(**sizes)
        self.run(name, **sizes)
        (trace,) = self.job.ask(f"summary {name} --pool cpu")["traces"]
        return trace["pools"][0]["peak_allocated_bytes"]

    def assert_near(self, what, ours, theirs, share):
        print(f"\n{self.name}: {what} is {ours:,} against {theirs:,}, {ours / theirs - 1:+.2%}")
        assert ours == pytest.approx(theirs, rel=share), what


@pytest.fixture
def trainer(request, job, model, device):
    forker = request.getfixturevalue("finetuner" if model == "distilgpt2" else "forker")
    return Trainer(forker, job, model, device)


def assert_roles(trainer, trace, counted):
    """Each role is compared at the moment at which it is whole."""
    job, pool = trainer.job, f"--pool {trainer.pool}"
    for phase, roles in [
        ("forward", {"activations": 0.05}),
        ("backward", {"parameters": 0.01, "gradients": 0.01, "optimizer": 0.01}),
    ]:
        found = job.ask(f"top {trace} --by role {pool} --at phase:{phase}")["roles"]
        for role, share in roles.items():
            trainer.assert_near(role, found[f"{role}_bytes"], counted[role], share)
    at_peak = job.ask(f"top {trace} --by role {pool}")
    other = at_peak["roles"]["other_bytes"] / at_peak["live_bytes"]
    print(f"{trainer.name}: other is {other:.2%} of the peak")
    assert other < 0.05
    return at_peak


@cases(("transformer", "cuda"), ("convolutional", "cpu"), ("recurrent", "cpu"))
def test_roles_equal_the_tensors_own_sizes(trainer):
    counted = trainer.run("run", batch=8, length=32)
    assert not assert_roles(trainer, "run", counted)["roles"]["inferred"]


@cases(("transformer", "cuda"), ("convolutional", "cpu"), ("recurrent", "cuda"))
def test_batches_2_and_3_predict_batch_48(trainer):
    for batch in (2, 3):
        trainer.run(f"b{batch}", batch=batch, length=16)
    fit = trainer.job.ask("fit b2 b3 --vary batch --at 48")
    predicted = fit["predictions"][0]["peak_allocated_bytes"]
    trainer.assert_near("batch 48", predicted, trainer.peak(batch=48, length=16), 0.02)


@pytest.mark.parametrize(("model", "device"), [("transformer", "cuda")])
def test_mixed_precision_is_predicted_too(trainer):
    for batch in (2, 3):
        trainer.run(f"b{batch}", exact=True, batch=batch, autocast=1)
    fit = trainer.job.ask("fit b2 b3 --vary batch --at 48")
    predicted = fit["predictions"][0]["peak_allocated_bytes"]
    trainer.assert_near("batch 48", predicted, trainer.peak(batch=48, autocast=1), 0.005)


@cases(("transformer", "cuda"), ("recurrent", "cuda"))
def test_three_lengths_predict_one_16_times_as_long(trainer):
    for length in (8, 12, 16):
        # As `fit` itself records. A square magnifies the rounding of sizes some thousand times.
        trainer.run(f"l{length}", exact=True, batch=2, length=length)
    fit = trainer.job.ask("fit l8 l12 l16 --vary length --at 256")
    predicted = fit["predictions"][0]["peak_allocated_bytes"]
    trainer.assert_near("length 256", predicted, trainer.peak(batch=2, length=256), 0.02)


@cases(("transformer", "cuda"), devices=["cuda"])
def test_the_largest_batch_fits_and_a_larger_one_does_not(trainer, model):
    job, mib = trainer.job, 4096 if model == "distilgpt2" else 512
    for batch in (2, 3):
        trainer.run(f"b{batch}", batch=batch)
    fit = job.ask(f"fit b2 b3 --vary batch --capacity {mib}MiB")
    largest, better = fit["largest_fitting"], fit["better_setting"]
    print(f"\n{trainer.name}: batch {largest} is named for {mib} MiB, and {better}")
    job.env["FAKE_CUDA_MIB"] = str(mib)
    assert trainer.run(batch=largest)
    assert trainer.run(batch=math.ceil(largest * 1.05)) is None
    if better:
        job.env["PYTORCH_CUDA_ALLOC_CONF"] = better["conf"]
        assert better["largest_fitting"] > largest and trainer.run(batch=better["largest_fitting"])
