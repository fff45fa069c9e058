"""Sets up a Python of another platform on x86-64 Debian or Ubuntu, for `make test-windows` and `test-arm`.

    python scripts/emulated_python.py windows FOLDER     # under Wine
    python scripts/emulated_python.py arm FOLDER         # aarch64 Linux, under qemu

FOLDER/python then starts it. Everything is unpacked into FOLDER, so root is not needed. The emulator comes
from apt (whose lists must be current), Python from conda-forge through micromamba, and the rest from PyPI.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

# The host's own version, so that its pip can write the bytecode, which is slow to do under emulation.
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
FOR_TESTS = ["pytest", "scipy", "shapely", "colorama"]
# pip reads markers for the host, and would add the CUDA libraries of x86-64 Linux. Torch needs only these.
FOR_TORCH = ["fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing_extensions"]


def run(*command: str | Path, cwd: str | None = None, **environment: str) -> str:
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True
    )
    return done.stdout


def unpack_debian(packages: list[str], folder: Path) -> None:
    """Those packages, and whatever they need that this machine lacks."""
    plan = run("apt-get", "install", "--simulate", "--no-install-recommends", *packages, LC_ALL="C")
    lacking = [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
    with tempfile.TemporaryDirectory() as downloads:
        run("apt-get", "download", "-qq", *{*packages, *lacking}, cwd=downloads)
        for archive in Path(downloads).iterdir():
            run("dpkg-deb", "--extract", archive, folder)


def install_python(prefix: Path, platform: str, *more: str) -> None:
    options = "--quiet", "--yes", "--prefix", prefix, "--platform", platform, "--channel", "conda-forge"
    settings = {"MAMBA_ROOT_PREFIX": str(prefix.with_name("mamba")), "CONDA_OVERRIDE_GLIBC": "2.28"}
    run("micromamba", "create", *options, f"python={VERSION}", *more, **settings)


def install_wheels(site: Path, tags: list[str], torch: list[str]) -> None:
    extras = PROJECT["optional-dependencies"]
    wanted = [*PROJECT["dependencies"], *extras["cuda13"], *extras["onnx"], *FOR_TESTS, *FOR_TORCH]
    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-warn-conflicts",
        "--only-binary=:all:",
        "--upgrade",
    )
    options = [f"--target={site}", *(f"--platform={tag}" for tag in tags)]
    run(*pip, *options, *(name for name in wanted if not name.startswith("torch")))
    run(*pip, *options, "--no-deps", *torch)


def write_launcher(path: Path, command: list[str | Path], environment: dict[str, str | Path]) -> None:
    words = ["env", *(f"{name}={value}" for name, value in environment.items()), *map(str, command)]
    path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    path.chmod(0o755)


def windows(folder: Path) -> None:
    prefix, usr = folder / "prefix", folder / "debian" / "usr"
    unpack_debian(["wine64", "libwine", "libz-mingw-w64"], usr.parent)
    libraries, loader = usr / "lib" / "x86_64-linux-gnu", usr / "lib" / "wine" / "wine64"
    # Wine starts the file called wineserver, which in Debian is a script that looks in /usr.
    shutil.copy(loader.with_name("wineserver64"), loader.with_name("wineserver"))
    # libwine's installation script would supply zlib, with the mark by which Wine knows its own libraries.
    zlib = bytearray((usr / "x86_64-w64-mingw32" / "lib" / "zlib1.dll").read_bytes())
    zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
    (libraries / "wine" / "x86_64-windows" / "zlib1.dll").write_bytes(zlib)

    install_python(prefix, "win-64")
    shutil.rmtree(prefix / "lib", ignore_errors=True)  # Windows would confuse it with Lib
    (prefix / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)  # its query aborts Wine 8
    install_wheels(prefix / "Lib" / "site-packages", ["win_amd64"], ["torch", "torchvision"])

    microsofts = [
        x.stem for name in ("ucrtbase", "msvcp", "vc", "concrt") for x in prefix.glob(f"{name}*.dll")
    ]
    environment: dict[str, str | Path] = {
        "WINEPREFIX": folder / "wine",
        "WINELOADER": loader,
        "WINEDEBUG": "-all",
        "WINEPATH": f"Z:{prefix};Z:{prefix}/Library/bin",
        # The real C and C++ runtimes, and none of the parts of Wine that open windows or download.
        "WINEDLLOVERRIDES": f"{','.join(microsofts)}=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
        "LD_LIBRARY_PATH": libraries,
        "KMP_AFFINITY": "disabled",  # torch's OpenMP would ask about NUMA, which Wine 8 cannot answer
    }
    write_launcher(folder / "python", [loader, prefix / "python.exe"], environment)


def arm(folder: Path) -> None:
    prefix, debian = folder / "prefix", folder / "debian"
    unpack_debian(["qemu-user-static"], debian)
    install_python(prefix, "linux-aarch64", "libstdcxx", "sysroot_linux-aarch64=2.28")
    tags = [f"manylinux{glibc}_aarch64" for glibc in ("_2_28", "_2_27", "_2_26", "_2_25", "2014")]
    # The last torch whose Arm wheel loads without CUDA's libraries.
    install_wheels(
        prefix / "lib" / f"python{VERSION}" / "site-packages", tags, ["torch==2.10.0", "torchvision==0.25.0"]
    )

    # qemu prefers the sysroot's files to the host's. ONNX Runtime crashes on an x86 /proc/cpuinfo.
    sysroot = prefix / "aarch64-conda-linux-gnu" / "sysroot"
    neoverse_n1 = {
        "Features": "fp asimd atomics fphp asimdhp asimddp",
        "CPU implementer": "0x41",
        "CPU architecture": "8",
        "CPU variant": "0x3",
        "CPU part": "0xd0c",
        "CPU revision": "1",
    }
    core = "".join(f"{name}\t: {value}\n" for name, value in neoverse_n1.items())
    (sysroot / "proc").mkdir(exist_ok=True)
    cores = [f"processor\t: {number}\n{core}\n" for number in range(os.cpu_count() or 1)]
    (sysroot / "proc" / "cpuinfo").write_text("".join(cores))

    # Python is told that the launcher is its own executable, so that its subprocesses are emulated too.
    launcher = prefix / "bin" / "emulated-python"
    qemu = debian / "usr" / "bin" / "qemu-aarch64-static"
    options = "-cpu", "neoverse-n1", "-L", sysroot, "-E", f"LD_LIBRARY_PATH={prefix / 'lib'}", "-0", launcher
    write_launcher(launcher, [qemu, *options, prefix / "bin" / f"python{VERSION}"], {})
    shutil.copy(launcher, folder / "python")


if __name__ == "__main__":
    platforms = {"windows": windows, "arm": arm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("platform", choices=platforms)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    platforms[arguments.platform](arguments.folder.resolve())
