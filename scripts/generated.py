"""What the scripts that generate files share."""

import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "deploy/chart"


def header(source: str, comment: str = "# {}") -> str:
    return comment.format(f"Generated from {source} by `make generate`.") + "\n"


def update(files: Mapping[Path, str]) -> None:
    """Writes the files that differ. With --check on the command line, exits at the first of them instead."""
    for path, content in files.items():
        if path.exists() and path.read_text() == content:
            continue
        if "--check" in sys.argv:
            sys.exit(f"{path.relative_to(ROOT)} is out of date; run `make generate`")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
