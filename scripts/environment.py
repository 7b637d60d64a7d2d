"""Install the development environments. The Makefile calls this, and keeps the stamps that skip a second run."""

import argparse
import shutil
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
OVERLAY = ROOT / ".envs" / "transformers-5.17"

TORCH = "torch==2.13.0"
TRITON = "triton==3.6.0; sys_platform == 'linux'"
HUB_STACK = ["transformers==5.27.*", "kernels==0.19.*", "accelerate"]
# The oldest supported pair, and those of its dependencies that HUB_STACK lacks or has in too new a version.
OLD_HUB_STACK = [
    *("transformers==5.17.*", "kernels==0.16.*", "kernels-data==0.16.*"),
    *("huggingface_hub==1.33.*", "httpx<1", "httpcore<2", "certifi"),
]

ACCELERATOR = "import torch; assert torch.accelerator.is_available(); print(torch.accelerator.current_accelerator())"
TORCH_VERSION = "from importlib.metadata import version; print('torch==' + version('torch'))"
TRITON_PATH = "from importlib.util import find_spec; print(find_spec('triton').origin)"
SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"


def ask(python: Path | str, code: str) -> str:
    """The last line that `code` prints under `python`, or nothing if it fails."""
    result = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
    return result.stdout.splitlines()[-1] if result.returncode == 0 else ""


def install(*arguments: str) -> None:
    print("pip install", *arguments, flush=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT, check=True)


def inherit_packages() -> None:
    """Show this interpreter's packages to .venv. `--system-site-packages` would miss those of an active venv."""
    directories = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    lines = (f"import site; site.addsitedir({directory!r})\n" for directory in directories)
    Path(ask(PYTHON, SITE_PACKAGES), "inherited.pth").write_text("".join(lines))


def make_venv() -> None:
    if not (VENV / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    if not ask(PYTHON, TORCH_VERSION):
        if accelerator := ask(sys.executable, ACCELERATOR):
            print(f"Keeping the torch of {sys.executable}, which drives {accelerator}", flush=True)
            inherit_packages()
        else:
            install(TORCH)
    # A GPU build of torch brings the Triton that it was tested with.
    if not ask(PYTHON, TRITON_PATH):
        install("triton-ascend" if ask(PYTHON, ACCELERATOR) == "npu" else TRITON)
    # Naming the installed torch stops pip from replacing it to satisfy another package.
    install(ask(PYTHON, TORCH_VERSION), *HUB_STACK, "--editable", ".[dev,benchmark]")


def make_overlay() -> None:
    """A directory that, put on PYTHONPATH, takes .venv back to the oldest supported transformers and kernels."""
    partial = OVERLAY.with_name(OVERLAY.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    install("--no-deps", "--target", str(partial), *OLD_HUB_STACK)
    shutil.rmtree(OVERLAY, ignore_errors=True)
    partial.rename(OVERLAY)


def main() -> None:
    makers = {"venv": make_venv, "overlay": make_overlay}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", choices=makers)
    try:
        makers[parser.parse_args().environment]()
    except subprocess.CalledProcessError as error:
        parser.exit(1, f"Set-up failed at: {' '.join(map(str, error.cmd))}\n")


if __name__ == "__main__":
    main()
