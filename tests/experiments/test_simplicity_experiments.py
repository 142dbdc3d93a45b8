import json
from pathlib import Path

import pytest

from lfp_lightning.cli import main


@pytest.mark.parametrize("name", ["trees", "wide-gp", "collapse", "lyapunov", "nearest-neighbour", "order-generalises"])
def test_the_quick_version_passes_its_checks_and_rejects_its_controls(name):
    code = main(["reproduce", name, "--quick", "--run_dir", "run"])
    summary = json.loads(Path("run/summary.json").read_text(encoding="utf-8"))
    assert [check for check in summary["checks"] if not check["passed"]] == [] and code == 0
    assert any(check["name"].startswith("Control") for check in summary["checks"])
    assert Path(f"run/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert Path(f"run/{name}.pdf").read_bytes().startswith(b"%PDF")
