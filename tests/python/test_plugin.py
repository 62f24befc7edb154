"""The pytest plugin, in a pytest of its own."""

import re
import sys

import pytest

TESTS = """
    import pytest

    @pytest.mark.max_memory("10MiB")
    def test_within():
        bytearray(5 << 20)

    @pytest.mark.max_memory("10MiB")
    def test_beyond():
        [str(number) * 100 for number in range(50_000)]

    @pytest.mark.max_memory("ten")
    def test_nonsense():
        pass

    @pytest.mark.parametrize("name", ["a/b, c"])
    def test_unlimited(name):
        bytearray(40 << 20)
"""


def run_pytest(job, *options, python=sys.executable, code=1):
    command = [python, "-m", "pytest", "-p", "_poolscope_pytest", "-p", "no:cacheprovider"]
    return job.execute(*command, "job.py", *options, code=code).stdout


@pytest.mark.parametrize("options", [[], ["--poolscope"]])
def test_a_marker_limits_a_test_and_a_table_shows_each_peak(job, options):
    job.install_package().write(TESTS)
    printed = run_pytest(job, *options)
    assert "2 failed, 2 passed" in printed and "'ten' is not a size" in printed
    assert re.search(r"the test took 2\d\.\d MiB in heap, above its limit of 10.0 MiB", printed)
    peaks = re.findall(r"^ +(\d+)\.\d MiB +job.py::(\w+)", printed, re.MULTILINE)
    shown = [("40", "test_unlimited"), ("5", "test_within")] if options else []
    assert peaks[::2] == shown


def test_names_that_differ_only_in_a_mark_are_two_tests(job):
    job.install_package().write(
        """
        import pytest

        @pytest.mark.parametrize("shape", ["1,1", "1_1"])
        @pytest.mark.max_memory("20MiB")
        def test_shape(shape):
            bytearray(1 << 20 if shape == "1,1" else 40 << 20)
        """
    )
    assert "1 failed, 1 passed" in run_pytest(job)


def test_tensors_count_although_torch_was_imported_first(job, cuda):
    (job.path / "conftest.py").write_text("import torch")
    job.install_package().write(
        """
        import pytest, torch

        @pytest.mark.max_memory("10MiB", pool="gpu:0")
        def test_beyond():
            torch.empty(30 << 20, dtype=torch.uint8, device="cuda")
        """
    )
    # That Python has no pytest of its own.
    job.env["PYTHONPATH"] += ":" + pytest.__path__[0].removesuffix("pytest")
    job.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert "took 30.0 MiB in gpu:0" in run_pytest(job, "--poolscope", python=cuda)
