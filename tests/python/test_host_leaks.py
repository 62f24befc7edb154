"""Leaks outside the tensors, which the light heap finds beside them with default options."""

import sys

import pytest

JOB = """
    import numpy as np
    import torch
    from torch import nn

    class Data(torch.utils.data.Dataset):
        cache = {}

        def __len__(self):
            return 1600

        def __getitem__(self, index):
            self.cache[index] = np.ones(8192, "float32")  # cache
            return torch.randn(16)

    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.ReLU())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(Data(), 8, num_workers=2, multiprocessing_context="fork")
    losses, log = [], []
    for step, batch in enumerate(loader):
        loss = model(batch).square().mean()  # graph
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss)
        log.extend({"step": step, "text": f"{step} {n}" + "x" * 100} for n in range(1000))  # log
"""


def test_kept_graphs_records_and_a_cache_in_workers_are_named_by_line(job, cpu):
    job.record(cpu, JOB, options="")
    main, *workers = job.traces()
    assert len(workers) == 2

    def growing(trace, options=""):
        trend = job.ask(f"trend {trace['path']} {options}")
        assert trend["verdict"] == "MONOTONIC_GROWTH"
        return " ".join(site["name"] for site in trend["sites"] if site["course"] == "growing")

    assert f"job.py:{job.line('graph')})" in growing(main, "--pool heap")
    assert f"job.py:{job.line('log')})" in growing(main)
    for worker in workers:
        assert f"job.py:{job.line('cache')})" in growing(worker)

    gates = job.execute("poolscope", "check", "run", "--max-growth", "1MiB", code=1).stdout
    failed = [line for line in gates.splitlines() if line.startswith("FAIL ")]
    assert all(any(trace["path"] in line for line in failed) for trace in [main, *workers]), gates
    # The heap of the imports is far above this, and is gated only by name.
    job.execute("poolscope", "check", main["path"], "--max-peak", "20MiB")
    job.execute("poolscope", "check", main["path"], "--max-peak", "20MiB", "--pool", "heap", code=1)


def test_a_leak_of_small_objects_says_how_far_its_line_can_be_trusted(job):
    source = """
        import time
        kept = []
        for round in range(300):
            kept.extend(f"{round} {n}" * 20 for n in range(2000))
            time.sleep(0.005)
    """
    job.record(sys.executable, source, options="")
    trend = job.ask("trend run --pool mapped")
    assert trend["verdict"] == "MONOTONIC_GROWTH"
    assert any("charged to the line that first needed it" in text for text in trend["advice"])


OWN_HEAP = """
    import os, time
    import poolscope

    older = [bytes(5000) for _ in range(4000)]
    with poolscope.record("run", heap="light", heap_interval="32KiB"):
        import sqlite3
        del older
        kept = []
        for round in range(2000):
            kept.append(b"x" * 20_000)  # kept
            passing = b"y" * 30_000
        database = sqlite3.connect(":memory:")
        database.execute("create table t as select zeroblob(10000000)")  # later
        if (child := os.fork()) == 0:
            os._exit(len(bytes(100_000)) % 2)
        assert os.waitpid(child, 0)[1] == 0
    assert len([bytes(5000) for _ in range(4000)]) == 4000
"""


def test_the_package_starts_a_light_heap_in_its_own_process(job):
    job.install_package().write(OWN_HEAP)
    job.execute(sys.executable, "job.py")
    top = job.ask("top run --pool heap --at end")
    assert top["estimated"]
    held = {site["name"]: site["bytes"] for site in top["sites"]}
    assert held[f"<module> (job.py:{job.line('kept')})"] == pytest.approx(40e6, rel=0.15)
    assert held[f"<module> (job.py:{job.line('later')})"] == pytest.approx(11e6, rel=0.25)

    job.env["LD_PRELOAD"] = "libjemalloc.so.2"
    refused = job.execute(sys.executable, "job.py", code=1)
    assert "only with glibc's own malloc" in refused.stderr
