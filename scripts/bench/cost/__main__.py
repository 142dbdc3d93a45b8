"""Run the benchmarks and print their table: ``python -m scripts.bench.cost [NAME ...] [--device cuda]``."""

import argparse
import ast
import dataclasses
import importlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.bench.cost.harness import Comparison

HERE = Path(__file__).parent
COLUMNS = ("Work", "Beside", "Ratio (range)", "Ours, peer", "Target", "Peak memory", "Met", "Also")


def find_benchmarks() -> list[str]:
    """Read from the source: a child inherits this process's peak memory, so it must not import torch."""
    return [
        f"{path.stem}.{node.name}"
        for path in sorted(HERE.glob("*.py"))
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef) and "benchmark" in map(ast.unparse, node.decorator_list)
    ]


def run_here(name: str, device: str, output: Path) -> None:
    module, function = name.split(".")
    result = getattr(importlib.import_module(f"scripts.bench.cost.{module}"), function)(device)
    rows = result if isinstance(result, list) else [result]
    output.write_text(json.dumps([dataclasses.asdict(row) for row in rows]))


def run_apart(name: str, device: str) -> list[Comparison] | None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.json")
        command = [sys.executable, "-m", "scripts.bench.cost", name, "--device", device, "--output", str(output)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            print(f"{name} failed:\n{finished.stderr[-2000:]}", file=sys.stderr)
            return None
        return [Comparison(**row) for row in json.loads(output.read_text())]


def cells(row: Comparison) -> tuple[str, ...]:
    ratios, ratio, times = row.ratios, "", ""
    if ratios:
        ratio = (
            f"{statistics.median(ratios):.3g}×{' faster' if row.faster else ''} ({min(ratios):.3g}–{max(ratios):.3g})"
        )
        times = f"{statistics.median(row.ours):.3g} s, {statistics.median(row.peer):.3g} s"
    limits = (("≤ {:g}×", row.at_most), ("≥ {:g}×", row.faster), ("< {:g} MB", row.memory_limit_mb))
    target = "; ".join(text.format(limit) for text, limit in limits if limit is not None)
    also = "; ".join(f"{name}: {value}" for name, value in row.extra.items())
    return row.work, row.beside, ratio, times, target, f"{row.peak_mb:.0f} MB", "yes" if row.passed else "NO", also


def main() -> int:
    known = find_benchmarks()
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Benchmarks: {', '.join(known)}")
    parser.add_argument("names", nargs="*", help="benchmarks, or the start of their names; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.output:
        run_here(args.names[0], args.device, args.output)
        return 0
    chosen = [name for name in known if name.startswith(tuple(args.names or [""]))]
    if not chosen:
        parser.error(f"no benchmark starts with {args.names}; there are {', '.join(known)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, device {args.device}\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}", flush=True)
    passed = True
    for name in chosen:
        rows = run_apart(name, args.device)
        passed &= rows is not None and all(row.passed for row in rows)
        for row in rows or ():
            print(f"| {' | '.join(cells(row))} |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
