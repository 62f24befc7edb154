"""Gives a CUDA build of PyTorch the libraries that it needs to load, and device.c as its GPU.

Run it with the Python that has that PyTorch. Tensors can then be made and freed on `cuda` by the
real allocator, and models can take their steps there, although nothing is computed.
"""

import importlib.util
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

DEVICE = Path(__file__).with_name("device.c")
PARAMETERS = ", ".join(f"long {name}" for name in "abcdefghij")
TWIN = """
    static long (*own)();
    if (!own) own = dlsym(dlopen("libfake_device.so", RTLD_NOW), "{}");
    return own(a, b, c, d, e, f, g, h, i, j);
"""
NVML = [
    "nvmlInit",
    "nvmlInit_v2",
    "nvmlDeviceGetCount_v2",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlSystemGetCudaDriverVersion_v2",
    "nvmlDeviceGetGpuFabricInfoV",
]


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def wanted(folder: Path) -> dict[str, dict[str, str]]:
    """By missing library, the functions that PyTorch takes from it, and their versions."""
    libraries: dict[str, dict[str, str]] = defaultdict(dict)
    homeless: dict[str, str] = {}
    for path in [*folder.glob("libtorch*.so"), *folder.glob("libc*[a-z].so")]:
        for name in re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", output("readelf", "-d", path)):
            libraries.setdefault(name, {})
        homes = {}
        for line in output("objdump", "-p", path).partition("Version References")[2].splitlines():
            if line.startswith("  required from"):
                home = line.split()[-1].rstrip(":")
            elif line.startswith("    0x"):
                homes[line.split()[-1]] = home
        for line in output("nm", "-D", "--undefined-only", path).splitlines():
            name, _, version = line.split()[-1].partition("@")
            if homes.get(version) in libraries:
                libraries[homes[version]][name] = version
            elif not version and re.match("cu|nccl|nv", name):
                homeless[name] = ""
    for functions in libraries.values():
        functions.update(homeless if not functions else {})
    libraries["libnvidia-ml.so.1"] = dict.fromkeys(NVML, "")
    return libraries


def install(folder: Path, scratch: Path) -> None:
    shared = ["cc", "-O2", "-shared", "-fPIC"]
    device = folder / "libfake_device.so"
    subprocess.run([*shared, DEVICE, f"-Wl,-soname,{device.name}", "-o", device], check=True)
    own = output("nm", "-D", "--defined-only", "--format=just-symbols", device).split()
    for library, functions in wanted(folder).items():
        # A function of the device is reached through its twin, which has no version.
        source = "#include <dlfcn.h>\n"
        versions = defaultdict(list)
        for name, version in functions.items():
            versions[version].append(name)
            body = TWIN.format(name) if name in own else "return 0;"
            source += f"long {name}({PARAMETERS}) {{ {body} }}\n"
        script = "".join(f"{v} {{ {'; '.join(names)}; }};" for v, names in versions.items() if v)
        (scratch / "stubs.c").write_text(source)
        (scratch / "versions").write_text(script or "{ global: *; };")
        options = f"-Wl,-soname,{library},-rpath,$ORIGIN,--version-script,{scratch}/versions"
        subprocess.run([*shared, scratch / "stubs.c", options, "-o", folder / library], check=True)


if __name__ == "__main__":
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin, "this Python has no PyTorch"
    with tempfile.TemporaryDirectory() as scratch:
        install(Path(spec.origin).with_name("lib"), Path(scratch))
