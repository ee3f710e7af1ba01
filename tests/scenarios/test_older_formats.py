"""What a release stored opens whole.

`tests/data/format-1` has a data folder and its backup, made by commit d74b399, and what its views showed.
"""

import json
import tarfile
from decimal import Decimal

import pytest

from tests.support.deployments import Embedded, OnKafka
from tests.support.processes import ROOT, runwatch

DATA = ROOT / "tests/data/format-1"


@pytest.fixture(params=["folder", "backup"])
def upgraded(request, tmp_path):
    """The folder is migrated in place. The backup goes into a database that has been migrated already."""
    (config := tmp_path / "runwatch.yaml").write_text("prices: {my-finetune: {input: 1, output: 1}}")
    if request.param == "folder":
        with tarfile.open(DATA / "folder.tar.gz") as archive:
            archive.extractall(tmp_path, filter="tar")
        deployment = Embedded(tmp_path, RUNWATCH_CONFIG=config)
    else:
        deployment = OnKafka(tmp_path, *map(request.getfixturevalue, ("kafka", "clickhouse")), RUNWATCH_CONFIG=config)
        restored = runwatch("restore", DATA / "backup.zip", **deployment.env)
        assert restored.stdout == "Restored 2 runs.\n", restored.stderr
    with deployment:
        yield deployment


def test_format_1_shows_what_it_showed_and_can_be_repriced(upgraded):
    for view, rows in json.loads((DATA / "views.json").read_text(), parse_float=Decimal).items():
        if view == "llm_calls":  # `up` concludes the last commit's runs again, and then names each call's own step
            rows = [{name: value for name, value in row.items() if name != "parent_id"} for row in rows]
        columns = ", ".join(rows[0])
        assert upgraded.sql(f"SELECT {columns} FROM {view} ORDER BY ALL") == rows
    assert upgraded.read(f"/api/runs/{'2' * 32}/why")["failed_step"] == "search"

    assert upgraded.command("reprice").stdout.endswith("Repriced 1 call in 1 run.\n")
    costs = {call["model"]: call["cost_usd"] for call in upgraded.rows("llm_calls", "1" * 32)}
    # The calls that format 1 priced keep their costs.
    assert costs == {"gpt-4o": Decimal("0.0026"), "gpt-5": Decimal("0.125"), "my-finetune": 1}
    upgraded.run("1" * 32, cost_usd=sum(costs.values()), unpriced_calls=0)
