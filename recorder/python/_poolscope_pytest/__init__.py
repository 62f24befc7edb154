"""The pytest plugin: each test's peak memory, and a marker that limits it.

pytest loads this wherever poolscope is installed. So it imports `poolscope` only once it is asked
to measure something.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from typing import Any

import pytest

MARKER = "max_memory"
RESTARTED = "POOLSCOPE_PYTEST_DIR"
"""Set in a pytest that this plugin has started under the recorder, to the recording's directory."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("poolscope")
    group.addoption("--poolscope", action="store_true", help="show each test's peak memory")
    group.addoption(
        "--poolscope-top",
        type=int,
        default=20,
        metavar="N",
        help="show only the N highest peaks, or with 0 all (default: 20)",
    )
    group.addoption(
        "--poolscope-dir",
        metavar="DIR",
        help="keep the recording here, with a phase for each test; implies --poolscope",
    )


def is_asked(config: pytest.Config) -> bool:
    return bool(config.getoption("poolscope") or config.getoption("poolscope_dir"))


def is_recorded() -> bool:
    """True under `poolscope record`, whose library was loaded before any import."""
    return "POOLSCOPE_DIR" in os.environ and "poolscope" in os.environ.get("LD_PRELOAD", "")


def can_restart(config: pytest.Config) -> bool:
    is_worker = hasattr(config, "workerinput")
    return sys.platform == "linux" and not (is_worker or RESTARTED in os.environ or is_recorded())


def restart(config: pytest.Config) -> int:
    """Runs the same pytest under the recorder, and returns its exit code.

    Only a library that is loaded first sees malloc and PyTorch's tensors. In a new process it is,
    whatever a conftest.py or another plugin has imported here.
    """
    from poolscope._command import executable

    invoked = config.invocation_params
    if invoked.plugins:
        raise pytest.UsageError(
            "poolscope cannot start pytest again with the plugins that were passed to pytest.main;"
            " run this program under `poolscope record --heap exact --`"
        )
    if capture := config.pluginmanager.getplugin("capturemanager"):
        capture.suspend_global_capture(in_=True)
    sys.stdout.flush()
    program = f"import sys; sys.path[:] = {sys.path!r}; import pytest; sys.exit(pytest.main())"
    with tempfile.TemporaryDirectory(prefix="poolscope-pytest-") as scratch:
        directory = os.path.join(invoked.dir, config.getoption("poolscope_dir") or scratch)
        record = [executable(), "record", "--heap=exact", "-o", directory]
        # Python's own allocator would hide small objects from the recorder.
        environment = {"PYTHONMALLOC": "malloc", **os.environ, RESTARTED: directory}
        command = [*record, "--", sys.executable, "-c", program, *invoked.args]
        with subprocess.Popen(command, cwd=invoked.dir, env=environment) as child:
            while True:
                try:
                    code = child.wait()
                    return code if code >= 0 else 128 - code
                except KeyboardInterrupt:
                    # The terminal has told the child too, which has its report to finish.
                    continue


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    return restart(config) if is_asked(config) and can_restart(config) else None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(size, pool=None): fail the test if it takes more than this, such as '200MiB'",
    )
    if is_recorded() and (is_asked(config) or RESTARTED in os.environ):
        measure(config)


def measure(config: pytest.Config) -> None:
    from .peaks import Peaks

    if not config.pluginmanager.has_plugin("poolscope-peaks"):
        config.pluginmanager.register(Peaks(config, MARKER, is_asked(config)), "poolscope-peaks")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    """A limit holds without `--poolscope` too. That there is one shows only after collection."""
    config = session.config
    if config.option.collectonly or not any(
        own.get_closest_marker(MARKER) for own in session.items
    ):
        return
    if is_recorded():
        measure(config)
    elif can_restart(config):
        if reporter := config.pluginmanager.getplugin("terminalreporter"):
            reporter.write_line(f"poolscope: starting again under the recorder, for {MARKER}")
        code = restart(config)
        if list(config.invocation_params.args) == sys.argv[1:]:
            # This session's reports would replace those of the one that ran the tests.
            os._exit(code)
        pytest.exit("the tests have run under poolscope, above", code)


def pytest_runtest_setup(item: Any) -> None:
    if item.get_closest_marker(MARKER) and not is_recorded():
        if sys.platform != "linux":
            pytest.skip(f"{MARKER} needs Linux")
        pytest.fail(f"{MARKER} cannot be checked here: add --poolscope", pytrace=False)
