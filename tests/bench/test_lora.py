import pytest

from bench import harness, lora
from tests.models.test_hugging_face import with_lora

pytestmark = pytest.mark.cpu


def test_lines_are_grouped_by_speaker_from_the_most_talkative():
    text = "A:\none\n\nB:\ntwo\nthree\n\nC:\n\n\nB:\nfour\n"
    assert lora.lines_by_speaker(text) == [["two", "three", "four"], ["one"], []]


def test_both_jobs_match_their_loops_on_a_tiny_model():
    net, each = with_lora("gpt2", task_type="CAUSAL_LM")
    for batch in each:
        del batch["labels"]
    for workload in lora.workloads(net, each, each[::-1]).values():
        loop, ours = (contender.build()() for contender in workload.contenders.values())
        assert harness.relative_error(ours, loop) < 1e-4


def test_a_missing_file_is_refused_before_any_download(tmp_path, capsys):
    with pytest.raises(SystemExit):
        lora.main([str(tmp_path)])
    assert "tinyshakespeare.txt does not exist" in capsys.readouterr().err
