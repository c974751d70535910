"""Writes the files that are derived from others. With --check, fails if any is out of date."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from gpuherd.model.crds import crds

ROOT = Path(__file__).resolve().parent.parent


def crd_files() -> dict[Path, str]:
    header = "# Generated from src/gpuherd/model/api.py by `make generate`.\n"
    return {
        ROOT / "deploy/chart/crds" / f"{crd['spec']['names']['plural']}.yaml": header
        + yaml.safe_dump(crd, sort_keys=False, width=100)
        for crd in crds()
    }


def grpc_files() -> dict[Path, str]:
    source = ROOT / "src"
    with tempfile.TemporaryDirectory() as out:
        targets = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpclib_python")]
        protos = sorted(source.rglob("*.proto"))
        env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}  # has grpclib's plugin
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{source}", *targets, *protos], env=env, check=True
        )
        return {source / path.relative_to(out): path.read_text() for path in Path(out).rglob("*.py*")}


def main() -> None:
    files = crd_files() | grpc_files()
    outdated = [path for path, content in files.items() if not path.exists() or path.read_text() != content]
    if "--check" in sys.argv and outdated:
        sys.exit(
            f"out of date, run `make generate`: {', '.join(str(path.relative_to(ROOT)) for path in outdated)}"
        )
    for path in outdated:
        path.write_text(files[path])


if __name__ == "__main__":
    main()
