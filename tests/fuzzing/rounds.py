"""A round: the cases of some seeds, compared together, and the shrinking of one that fails."""

from contextlib import suppress
from dataclasses import dataclass

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity

from fuzzing.comparison import AS_IT_IS, Format, compare
from fuzzing.kernels import KINDS, cases
from fuzzing.programs import compare_programs

FORMATS = (
    AS_IT_IS,
    Format("half", "half"),
    Format("half", "auto"),
    AS_IT_IS,
    Format("bfloat16", "half"),
    Format("half", "float"),
    Format("bfloat16", "auto"),
    Format("half", "auto", pack="auto"),
)
MEMORY_FORMATS = (
    Format("float", "float", "auto"),
    Format("half", "auto", "auto"),
    Format("float", "float", "never", "always"),
    Format("half", "half", "always", "always"),
    Format("float", "float", "always", "always"),
    Format("bfloat16", "auto", "auto", "always"),
    Format("half", "float", "never", "always"),
)
PROGRAM_FORMATS = (Format("float", "float", "never", "always"), Format("float", "float", "always", "always"))


class _Failed(Exception):
    """Tells Hypothesis that a case is one to shrink."""


@dataclass(frozen=True)
class Round:
    seeds: range
    format: Format = AS_IT_IS
    kinds: tuple[str, ...] = KINDS
    language: str = "cuda"
    is_program: bool = False  # Whether its nests run in a whole program, which may have them rearranged.

    def _compare(self, cases):
        return (compare_programs if self.is_program else compare)(cases, self.format)

    def _search(self, seed, test, *phases):
        """Hypothesis tries the simplest case, then a random one. Most later ones would be near copies."""
        settings = hypothesis.settings(
            max_examples=2,
            phases=(Phase.generate, *phases),
            database=None,
            deadline=None,
            derandomize=False,  # The seed does that job, and has the last word only if this is off.
            verbosity=Verbosity.quiet,
            suppress_health_check=list(HealthCheck),
        )
        hypothesis.seed(seed)(settings(hypothesis.given(cases(self.kinds, self.language))(test)))()

    def case(self, seed):
        found = []
        self._search(seed, lambda case: found.append(case))
        return found[-1]

    def findings(self):
        """By seed."""
        return dict(zip(self.seeds, self._compare([*map(self.case, self.seeds)]), strict=True))

    def smallest(self, seed, fails):
        """Shrinks a seed's case for as long as `fails` holds. None if it does not hold to begin with."""
        verdicts, failing = {}, [None]

        def test(case):
            if case not in verdicts:
                verdicts[case] = fails(case)
            if verdicts[case]:
                failing.append(case)
                raise _Failed

        with suppress(_Failed):
            self._search(seed, test, Phase.shrink)
        return failing[-1]

    def shrunk(self, seed, finding):
        def alone(case):
            return self._compare([case])[0]

        smallest = self.smallest(seed, lambda case: alone(case).kind == finding.kind)
        return alone(smallest) if smallest else finding

    def describe(self, seed, finding):
        return f"// Case {seed}, with {self.format}\n{finding.case!r}\n// {finding.kind}: {finding.detail}"
