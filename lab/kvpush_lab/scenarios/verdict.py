"""A scenario's figures, held against its invariants and its targets."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from kvpush_lab import results
from kvpush_lab.progress import console
from kvpush_lab.scenarios.bounds import Bounds, is_within


@dataclass
class Verdict:
    """An invariant, such as no wrong token or no leak, fails the run. So does a check that the fault was really made.

    A target is about speed, or about a judgement made from timings. A busy machine can miss one, so it is only
    reported. A figure of None never came about at all, and fails the run whichever it is.
    """

    figures: dict[str, object]
    invariants: Bounds = field(default_factory=dict)
    targets: Bounds = field(default_factory=dict)

    def announce(self) -> None:
        never = {name: bound for name, bound in self.targets.items() if self.figures[name] is None}
        broken, missed = self._outside({**self.invariants, **never}), self._outside(self.targets)
        for word, lines in (("Missed", missed), ("Broken", broken)):
            for line in lines:
                console.print(f"{word}: {line}")
        print(json.dumps(self.figures), flush=True)
        if name := os.environ.get(results.RECORD_VARIABLE):
            command = " ".join(Path(word).name for word in sys.argv)  # so no folder of this machine is published
            bounds = {**self.invariants, **self.targets}
            results.save(results.FOLDER / f"{name}.json", command, self.figures, bounds, results.fingerprint())
        if broken:
            raise SystemExit(1)

    def _outside(self, bounds: Bounds) -> list[str]:
        return [
            f"{name} is {self.figures[name]}, and should be {sign} {bound:g}"
            for name, (sign, bound) in bounds.items()
            if not is_within(self.figures[name], (sign, bound))
        ]
