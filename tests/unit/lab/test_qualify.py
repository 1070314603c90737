import contextlib
import sys

import pytest

from kvpush_lab.qualify import SCENARIOS, Progress, Shard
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


def test_every_scenario_that_needs_no_file_is_a_shard():
    commands = {each.name or each.callback.__name__.replace("_", "-") for each in scenario.registered_commands}
    assert commands - {each.split()[0] for each in SCENARIOS} == {"profiles"}


@pytest.mark.parametrize(("leaks", "seconds", "fails"), [(0, 9, False), (1, 1, True), (0, None, True)])
def test_a_broken_invariant_fails_a_run_and_a_missed_speed_target_does_not(leaks, seconds, fails):
    verdict = Verdict({"leaks": leaks, "seconds": seconds}, {"leaks": ("==", 0)}, {"seconds": ("<=", 5)})
    with pytest.raises(SystemExit) if fails else contextlib.nullcontext():
        verdict.announce()
