"""Real PyTorch on the CPU, recorded with no change to its script."""

import json

LOOP = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(300, 1000, bias=False)  # first
            self.second = nn.Linear(1000, 7)

        def forward(self, x):
            hidden = self.first(x)
            return self.second(hidden.tanh())  # second

    model = Model()
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        loss = model(torch.randn(500, 300)).square().mean()
        loss.backward()  # backward
        optimizer.step()
        optimizer.zero_grad()
"""


def test_events_and_totals_equal_the_profilers(job, cpu):
    source = """
    train()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        for _ in range(3):
            train()
    profile.export_chrome_trace("profile.json")
    with torch.no_grad():
        model(torch.randn(3, 300))
    """
    done = job.record(cpu, LOOP + source, options="")
    assert "warning" not in done.stderr and "PYTHONMALLOC" not in done.stderr
    events = json.loads((job.path / "profile.json").read_text())["traceEvents"]
    events = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    theirs = [[e["args"][key] for key in ("Addr", "Bytes", "Total Allocated")] for e in events]
    rows = job.rows("--pool cpu")
    sign = {"Allocate": 1, "Free": -1}
    ours = [
        [int(r["Address"], 16), sign[r["Is_Allocate"]] * int(r["Req_Size"]), int(r["Cur_Alloc"])]
        for r in rows
    ]
    start = ours.index(theirs[0], [row["Step"] for row in rows].index("1") - 1)
    assert len(theirs) > 300 and ours[start : start + len(theirs)] == theirs

    (trace,) = job.traces()
    phases = {phase["path"]: phase["entered"] for phase in job.pools()["cpu"]["phases"]}
    assert phases == {"setup": 1, "forward": 4, "backward": 4, "optimizer": 4, "eval": 1}
    assert (trace["status"], trace["steps"], trace["main_pool"]) == ("ok", 4, "cpu")
    assert "until the first tensor" in job.pools()["heap-until-tensors"]["caveat"]
    assert job.pools()["heap"]["estimated"] and job.pools()["heap"]["beside_tensors"]
    sites = {site["name"] for site in job.ask("top run --at peak")["sites"]}
    assert f"Model.__init__ (job.py:{job.line('first')})" in sites
    assert f"Model.forward (job.py:{job.line('second')})" in sites
    assert f"train (job.py:{job.line('backward')})" in sites


def test_every_thread_and_dataloader_worker_is_recorded(job, cpu):
    source = """
        import threading, torch
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return torch.zeros(1111)

        def work():
            held.append(torch.zeros(7777))  # thread
        held = [torch.zeros(5555)]
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        held.append(bytearray(3_000_000))  # heap
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        held += torch.utils.data.DataLoader(Data(), 4, **options)
        torch.zeros(99_999)
    """
    job.record(cpu, source, "--pools heap,tensors")
    main, *workers = job.traces()
    assert [trace["status"] for trace in [main, *workers]] == ["ok"] * 3
    process = f"--process {main['pid']}"
    assert job.own_frames(f"{process} --pool cpu")[4 * 7777] == [("work", job.line("thread"))]
    heap = job.own_frames(f"{process} --pool heap --size 2900K..3100K")
    assert [("<module>", job.line("heap"))] in heap.values()
    # Batches arrive in shared memory, whose reports must not disturb the allocator's total.
    totals = [int(row["Cur_Alloc"]) for row in job.rows(f"{process} --pool cpu")]
    assert min(totals[2 : totals.index(max(totals))]) >= 4 * (5555 + 7777)
    assert job.pools()["cpu-shared"]["peak_allocated_bytes"] == 2 * 4 * 4 * 1111
    for index, worker in enumerate(workers, 1):
        assert job.pools(index)["cpu"]["opening_allocated_bytes"] >= 4 * (5555 + 7777)
        rows = job.rows(f"--process {worker['pid']} --pool cpu --size 4444..4444 --kind allocate")
        assert len(rows) == 4


def test_a_fork_never_inherits_the_allocators_lock(job, cpu):
    source = """
        import os, signal, threading, torch
        @torch.jit.script
        def churn(x: torch.Tensor):
            for _ in range(100_000):
                x = x.clone()
            return x
        def spin():
            while not is_done:
                churn(torch.zeros(1))
        is_done = False
        thread = threading.Thread(target=spin)
        thread.start()
        hung = 0
        for _ in range(100):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                torch.UntypedStorage(8)
                os._exit(0)
            hung += os.waitpid(child, 0)[1] != 0
        is_done = True
        print(hung)
    """
    assert job.record(cpu, source, "--pools tensors --stacks off").stdout == "0\n"


def test_an_exception_goes_on_unchanged_and_names_its_phase(job, cpu):
    source = """
    import sys
    def fail(gradient):
        raise KeyError("no such gradient")
    def attempt():
        handle = model.first.weight.register_hook(fail)
        try:
            train()
        finally:
            handle.remove()
    try:
        attempt()
    except KeyError:
        pass
    train()
    train()
    sys.excepthook = lambda kind, error, _: print(kind, error)
    attempt()
    """
    recorded = job.record(cpu, LOOP + source, code=1)
    assert recorded.stdout == "<class 'KeyError'> 'no such gradient'\n"
    (trace,) = job.traces()
    failure = [trace[key] for key in ("status", "error_type", "failed_phase", "failed_step")]
    assert failure == ["failed", "KeyError", "backward", 2]


def test_a_spawned_worker_that_steps_inside_backward_names_its_error(job, cpu):
    source = """
    def work(_):
        optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        for number in range(3):
            with poolscope.phase("model"):
                loss = model(torch.randn(5, 300)).sum()
            assert number < 2
            loss.backward()

    import poolscope
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, start_method="fork")
    """
    job.install_package().record(cpu, LOOP + source, code=1)
    trace = job.traces()[1]
    failure = [trace[key] for key in ("error_type", "failed_phase", "failed_step", "steps")]
    assert failure == ["AssertionError", None, 2, 3]


def test_a_refused_tensor_is_a_failed_allocation(job, cpu):
    source = """
    model.register_forward_hook(lambda *_: torch.empty(1 << 50))  # huge
    train()
    """
    assert "can't allocate memory" in job.record(cpu, LOOP + source, code=1).stderr
    (trace,) = job.traces()
    assert (trace["status"], trace["error_type"]) == ("oom", "RuntimeError")
    (oom,) = job.ask("why run")["ooms"]
    assert (oom["pool"], oom["request_bytes"], oom["phase"]) == ("cpu", 4 << 50, "forward")


def test_torch_compile_sees_the_same_program(job, cpu):
    source = """
    import warnings
    from torch._dynamo.utils import counters
    warnings.simplefilter("error", UserWarning)
    import poolscope
    named = poolscope.phase("named")(lambda x: poolscope.mark("inside") or x + 1)
    torch.compile(named, backend="eager", fullgraph=True)(torch.zeros(1))
    train = torch.compile(train, backend="eager")
    for _ in range(3):
        train()
    print(dict(counters["stats"]), sorted(reason[:50] for reason in counters["graph_break"]))
    """
    job.install_package()
    assert job.record(cpu, LOOP + source).stdout == job.run(cpu, LOOP + source).stdout
    phases = {phase["path"]: phase["entered"] for phase in job.pools()["cpu"]["phases"]}
    assert phases["backward"] == 3 and job.traces()[0]["steps"] == 3


def test_a_killed_rank_leaves_its_step_and_phase(job, cpu):
    job.write(
        LOOP
        + """
    import os, signal
    torch.distributed.init_process_group("gloo")
    if os.environ["RANK"] == "1":
        calls = iter(range(99))
        model.second.weight.register_hook(
            lambda _: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 3 else None
        )
    model = nn.parallel.DistributedDataParallel(model)
    for _ in range(10):
        train()
    """
    )
    job.env["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "job.py"]
    job.execute("poolscope", "record", "-o", "run", "--", cpu, *torchrun, code=1)
    ranks = {t["rank"]: t for t in job.traces() if t["rank"] is not None and t["steps"]}
    assert sorted(ranks) == [0, 1] and ranks[0]["steps"] == 4
    killed = [ranks[1][key] for key in ("status", "failed_step", "failed_phase")]
    assert killed == ["killed", 3, "backward"]
    table = job.execute("poolscope", "summary", "run").stdout.splitlines()
    assert any(
        {"1", "killed", "backward", "3"} <= set(line.replace(",", " ").split()) for line in table
    )


def test_a_pytorch_that_does_not_report_is_named_loudly(job, cpu):
    # libc10 then finds its own functions before ours, as in a build that binds them at link time.
    source = """
        import ctypes, importlib.util, os, pathlib
        folder = pathlib.Path(importlib.util.find_spec("torch").origin).parent / "lib"
        ctypes.CDLL(folder / "libc10.so", os.RTLD_DEEPBIND)
        import torch
    """
    assert "NO TENSORS ARE BEING RECORDED" in job.record(cpu, source, options="").stderr
    assert "NO TENSORS" in job.traces()[0]["remarks"][0]


def test_a_leak_in_an_evaluation_after_the_last_step_is_growth(job, cpu):
    job.record(
        cpu,
        """
        import torch
        model, x, kept = torch.nn.Linear(256, 256), torch.ones(256, 256), []
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(40):
            model(x).sum().backward()
            optimizer.step()
        with torch.no_grad():
            for _ in range(300):
                kept.append(model(x).relu())  # kept
        """,
    )
    trend = job.ask("trend run")
    assert trend["verdict"] == "MONOTONIC_GROWTH"
    assert trend["sites"][0]["name"].endswith(f"job.py:{job.line('kept')})")
    job.execute("poolscope", "check", "run", "--max-growth", "1MiB", code=1)
    by_step = job.ask("trend run --by step")
    assert by_step["verdict"] == "STABLE_PLATEAU"
    assert any("highest peak, 76." in advice for advice in by_step["advice"])


def test_a_forward_pass_under_reentrant_checkpointing_is_in_its_step(job, cpu):
    job.record(
        cpu,
        """
        import torch
        from torch.utils.checkpoint import checkpoint
        model, x = torch.nn.Linear(8, 8), torch.ones(8, 8, requires_grad=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(3):
            checkpoint(model, x, use_reentrant=True).sum().backward()
            optimizer.step()
        """,
    )
    steps = {row["Step"] for row in job.rows("--pool cpu --phase forward")}
    assert steps == {"1", "2"}
    # The first pass looks like an evaluation, until a backward pass follows it.
    assert {row["Step"] for row in job.rows("--pool cpu --phase eval")} == {""}
