import inspect

import pytest
import torch

import diffparams as dp
from bench import machine
from bench.survey import __main__ as command
from bench.survey import registry


def test_every_public_function_is_surveyed_or_has_a_reason():
    covered = {name for job in registry.JOBS for name in job.partition("/")[0].split("+")}
    functions = {name for name in dp.__all__ if inspect.isfunction(getattr(dp, name))}
    assert covered <= set(dp.__all__)
    assert functions - covered <= registry.NOT_TIMED.keys()


@pytest.mark.slow
@pytest.mark.parametrize("job", registry.JOBS)
def test_each_job_agrees_with_all_its_plain_forms(job):
    _, plain = command.checked_runs(command.Choice(job, "small", False), torch.device("cpu"))
    subject = registry.SIZES["small"].subject(torch.device("cpu"))
    assert plain.keys() == registry.JOBS[job].build(subject).plain.keys()


def test_the_worst_gap_comes_first_and_a_wrong_row_fails_alone(monkeypatch, capsys):
    one = torch.ones(())

    def job(ours):
        return registry.Job(lambda _: registry.Comparison(ours, {"one": lambda: one}), False)

    jobs = {
        "quick": job(lambda: one),
        "wrong": job(lambda: 2 * one),
        "slow": job(lambda: torch.ones(10**5).mean()),
    }
    monkeypatch.setattr(command, "JOBS", jobs)
    monkeypatch.setattr(machine, "confine", lambda *_: None)
    assert command.main(["--sizes", "small", "--seconds", "0"]) == 1
    _, _, first, second, failure = capsys.readouterr().out.splitlines()
    assert first.startswith("| slow ")
    assert second.startswith("| quick ")
    assert failure.startswith("- wrong/small failed")
