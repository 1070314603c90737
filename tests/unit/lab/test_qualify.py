import contextlib
import sys

import pytest

from kvpush_lab.qualify import RESULTS, SCENARIOS, Progress, Shard, scenario_shard
from kvpush_lab.results import FOLDER, RECORD_VARIABLE
from kvpush_lab.scenarios.commands import scenario
from kvpush_lab.scenarios.verdict import Verdict


def test_a_later_run_repeats_only_what_failed_and_then_what_ran_on_other_code(tmp_path):
    def shard(name, status):
        code = f"open({str(tmp_path / 'ran')!r}, 'a').write({name!r}); print('Missed: speed'); exit({status})"
        return Shard(name, [sys.executable, "-c", code])

    shards = good, bad = shard("a", 0), shard("b", 1)
    for code in ("one", "one", "two"):
        (progress := Progress(tmp_path / code, tmp_path / "results.json", code)).run(shards, again=False)
    assert (tmp_path / "ran").read_text() == "ab" + "b" + "ba"
    assert (progress.has_passed(bad), progress.has_passed(good)) == (False, True)
    assert progress.result(good).missed == ["Missed: speed"]


def test_after_a_fix_the_shard_that_passed_longest_ago_runs_first(tmp_path):
    a, b = (
        Shard(name, [sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'a').write({name!r})"]) for name in "ab"
    )
    for code, shards in (("one", [b]), ("two", [a]), ("three", [a, b])):
        Progress(tmp_path, tmp_path / "results.json", code).run(shards, again=False)
    assert (tmp_path / "ran").read_text() == "b" + "a" + "ba"


def test_every_scenario_is_a_shard_and_every_record_is_made_by_one():
    commands = {each.name or each.callback.__name__.replace("_", "-") for each in scenario.registered_commands}
    assert commands == {each.split()[0] for each in SCENARIOS.values()}
    assert {each.stem for each in FOLDER.glob("*.json")} == {*SCENARIOS, RESULTS.stem}


def test_a_made_up_load_never_replaces_the_figures_of_a_public_trace(tmp_path):
    with_files, without = scenario_shard("advice", tmp_path), scenario_shard("advice", None)
    assert with_files.command[2:] == ["advice", "--chat", str(tmp_path / "azure-conv.csv")]
    assert without.command[2:] == ["advice"]
    records = [each.variables[RECORD_VARIABLE] for each in (with_files, without, scenario_shard("chaos", None))]
    assert records == ["advice", "", "chaos"]


@pytest.mark.parametrize(("leaks", "seconds", "fails"), [(0, 9, False), (1, 1, True), (0, None, True)])
def test_a_broken_invariant_fails_a_run_and_a_missed_speed_target_does_not(leaks, seconds, fails, monkeypatch):
    monkeypatch.delenv(RECORD_VARIABLE, raising=False)
    verdict = Verdict({"leaks": leaks, "seconds": seconds}, {"leaks": ("==", 0)}, {"seconds": ("<=", 5)})
    with pytest.raises(SystemExit) if fails else contextlib.nullcontext():
        verdict.announce()
