import re

import pytest
import torch

from bench import comparisons, growth, machine, tables
from bench.workload import Contender, Workload

pytestmark = pytest.mark.cpu


def test_each_table_of_the_page_has_a_command_and_names_its_machine():
    page = tables.PAGE.read_text()
    assert sorted(re.findall(r"<!-- table: (\S+) -->", page)) == sorted(tables.COMMANDS)
    for name in tables.COMMANDS:
        assert re.search(r"\|\n\nFrom `python -m bench[^`]*`, on \S", tables.read(page, name))


def test_the_readme_has_the_figures_of_the_page():
    expected = tables.headlines(tables.PAGE.read_text())
    assert tables.read(tables.README.read_text(), "headlines") == expected


def test_the_workloads_of_the_tables_exist():
    named = {name for table in comparisons.TABLES.values() for name in table.workloads}
    assert named <= comparisons.known_workloads().keys()


def test_only_the_table_that_was_measured_is_renewed(tmp_path, monkeypatch):
    for name in ("PAGE", "README"):
        (tmp_path / name).write_text(getattr(tables, name).read_text())
        monkeypatch.setattr(tables, name, tmp_path / name)
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    (tmp_path / "good.py").write_text("print('chatter\\n| a \\\\1 |')")
    (tmp_path / "bad.py").write_text("print('| b |'); 1 / 0")
    monkeypatch.setattr(tables, "COMMANDS", {"maml": "bad", "growth": "good"})
    before = tables.PAGE.read_text()
    assert tables.main([]) == 1
    new = f"\n| a \\1 |\n\nFrom `python -m good`, on {machine.name()}.\n\n"
    assert tables.PAGE.read_text() == before.replace(tables.read(before, "growth"), new)


def test_a_wrong_result_of_ours_gives_no_table(monkeypatch):
    def contender(value):
        return Contender(lambda: lambda: {"x": torch.tensor(value)})

    workload = Workload("", {"loop": contender(1.0), "ours": contender(2.0)})
    monkeypatch.setattr(comparisons, "known_workloads", lambda: {"toy": lambda: workload})
    with pytest.raises(SystemExit, match="ours is wrong"):
        list(comparisons.lines(comparisons.Table(["toy"], {"ours": "ours"}), seconds=0))


@pytest.mark.slow
@pytest.mark.parametrize("job", growth.JOBS)
def test_the_jobs_of_the_table_of_growth_run(job):
    make, fields = growth.JOBS[job]
    assert set(fields.split()) <= set(growth.Counts._fields)
    make(growth.Counts(clients=3, steps=2, layers=1, pieces=2))()
