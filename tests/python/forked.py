"""Runs many scripts after one `import torch`, which takes longer than a small training run.

    python forked.py [MODULE]... < jobs.jsonl

Each line is a job, with the script's `command`, its `directory` and `env`, the file for its
`output`, and the options of `poolscope.record` if it is to be recorded. Each job runs in a fork.
The answer is a line with its exit code. The modules are imported once, before the first job.
"""

import contextlib
import importlib
import json
import os
import runpy
import sys
import traceback
from typing import Any

import poolscope


def run(job: dict[str, Any]) -> int:
    os.chdir(job["directory"])
    os.environ.update(job["env"])
    output = os.open(job["output"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = job["command"]
    try:
        with poolscope.record(**job["record"]) if job["record"] else contextlib.nullcontext():
            runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    for module in ["torch._dynamo", *sys.argv[1:]]:
        importlib.import_module(module)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os._exit(run(json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
