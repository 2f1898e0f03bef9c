"""Writes expressions, from choices that Hypothesis makes and can shrink.

In a template, `$name` stands for what the method of that name writes. The first choice is the simplest,
and is what a failing kernel shrinks to. In an exact kernel every value is a small integer, so that every
format and every order of rounding must give the original's bits.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

from hypothesis import strategies as st

MARGIN = 16  # Elements of `x` before index 0 and after index n.


@dataclass(frozen=True)
class Scope:
    """What may be written at one place in a kernel."""

    floats: tuple[str, ...] = ("u", "v")  # Variables, which may be assigned.
    counters: tuple[str, ...] = ()  # From 0 to 5.
    exits: tuple[str, ...] = ()  # The jumps that one thread may take by itself.
    is_inside: bool = True  # Whether `i < n` is known.
    cells: tuple[str, ...] = ("y[i]", "z[i]", "*mine", "y[i]", "z[$own_index]")  # No other thread uses them.
    owned: tuple = ()  # Shared arrays in which each thread uses only its own element.
    readable: tuple[str, ...] = ()  # Elements that other threads wrote, and that none is writing.
    depth: int = 2  # How much deeper statements may nest.


@cache
def _below(count):
    return st.integers(0, count - 1)


@st.composite
def _optional(draw, odds, write):
    """A strategy keeps the choices of `write` together, so that shrinking can drop or move them as one."""
    return write() if draw(_below(odds)) else ""


class Chooser:
    def __init__(self, draw):
        self.draw = draw

    def below(self, count):
        # From 100 up Hypothesis mixes in constants of the imported modules, and a seed would not repeat.
        assert count <= 100
        return self.draw(_below(count))

    def one_in(self, count):
        return self.below(count) == count - 1

    def choose(self, *choices):
        return choices[self.below(len(choices))]

    def pick(self, *choices, **bound):
        choice = self.choose(*choices)
        return choice() if callable(choice) else self.write(choice, **bound)

    def write(self, template, **bound):
        def fill(match):
            return str(bound[match[1]]) if match[1] in bound else getattr(self, match[1])()

        return re.sub(r"\$(\w+)", fill, template)

    def optional(self, odds, write):
        """Nothing once in `odds` times."""
        return self.draw(_optional(odds, write))


class Expressions(Chooser):
    def __init__(self, draw, is_exact):
        super().__init__(draw)
        self.is_exact, self.scope, self.serial = is_exact, Scope(), 0

    @contextmanager
    def within(self, **changes):
        """What is declared inside is forgotten afterwards."""
        outer, self.scope = self.scope, replace(self.scope, **changes)
        yield
        self.scope = outer

    def fresh(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def small(self):
        return str(self.below(10))

    def divisor(self):
        """At most MARGIN."""
        return self.pick("2", "3", "4", "8", "16", "d", "d", "12")

    def compare(self):
        return self.pick("<", "<=", ">", ">=", "==", "!=")

    def key(self):
        return "keys[i]" if self.scope.is_inside else "(i < n ? keys[i] : 1)"

    def step(self):
        """From 0 to 5."""
        return self.pick("m", "3", *self.scope.counters * 2)

    def atom(self):
        return self.pick("(int)i", "(int)i", "m", "n", "$small", "$key", "p", "$step", "(int)threadIdx.x")

    def integer(self):
        return self.pick(
            "$atom",
            "$atom",
            "($atom + $atom)",
            "($atom - $atom)",
            "($atom * $divisor)",
            "min($atom, $atom)",
            "(int)$position",
            "(int)$position",
            "($atom % $divisor)",
            "($atom / $divisor)",
            "(int)((i - $small) / $divisor % 64)",  # It wraps if `i` is unsigned.
            "(int)((threadIdx.x - $small) >> $step & 63)",
        )

    def position(self):
        """From -MARGIN to below i + MARGIN."""
        signed = self.pick("(int)i", "((int)i - $small)", "((int)i + $small)", "((int)i - m)", "((int)i - 8)")
        either = self.pick("i", signed, "(i + $small)")
        return self.pick(
            "($either / $divisor)",
            "($either % $divisor)",
            "($either >> $step)",
            "($either & 7)",
            "($either & ~3)",
            "(i & ~7)",
            "(i & (d - 1))",
            "(i ^ 1)",
            "(i / 32)",
            "(i % 32)",
            "(i % ROW)",
            "(i % c + i / c)",
            "($signed / $divisor % $divisor)",
            "($signed % $divisor + 1)",
            "((i - $small) % $divisor)",
            "(threadIdx.x % $divisor)",
            "(i / $size * $size + (i + 1) % $size)",
            signed=signed,
            either=either,
            size=self.divisor(),
        )

    def own_index(self):
        """Another way to write `i`."""
        return self.pick(
            "i",
            "i / $size * $size + i % $size",
            "(i >> 3 << 3) + (i & 7)",
            "i + m - m",
            size=self.divisor(),
        )

    def element(self):
        scope = self.scope
        if scope.readable and not self.one_in(3):
            return self.pick(*scope.readable)
        with self.within(is_inside=True):
            text = self.pick(
                "x[AT(i)]",
                "x[AT(i)]",
                "x[AT(i) + $small]",
                "x[AT(i) - $small]",
                "x[AT(i) + $step]",
                "x[AT($position)]",
                "x[AT($position)]",
                "x[AT($position)]",
                "x[AT(wrap($integer, n))]",
                "x[AT(n - 1 - i)]",
                "x[$step]",
                "__ldg(&x[AT(i)])",
                "peek(x, (int)i + $atom - 4, n)",
                "(i >= $small ? x[AT(i) - 1] : 2.0f)",
                "(i + (m - 3) * 1u < n ? x[i + (m - 3) * 1u] : 1.0f)",
                *scope.cells,
            )
        return text if scope.is_inside else f"(i < n ? {text} : 0.0f)"

    def constant(self):
        return f"{self.below(10)}.0f" if self.is_exact else f"{(self.below(100) + 1) * 0.029:.3f}f"

    def variable(self):
        return self.pick(*self.scope.floats, *(array.own for array in self.scope.owned))

    def leaf(self):
        return self.pick("$variable", "$element", "$element", "$variable", "$element", "$constant", "a")

    def function(self):
        if self.one_in(20):  # These take long to compile.
            return self.choose("sinf", "cosf")
        return self.pick("floorf", "rintf", "expf", "exp2f", "tanhf", "logf", "sqrtf", "__sinf", "__cosf")

    def value(self):
        return self.pick(
            "$leaf", "limit($formula)", "fminf(fmaxf($formula, -20.0f), 20.0f)", "limit($formula)"
        )

    def formula(self):
        rounding = ("$function($leaf)", "$function($leaf) * $leaf", "$leaf / ($leaf + 0.3f)")
        return self.pick(
            "$leaf + $leaf",
            "$leaf - $leaf",
            "$leaf * $leaf + $leaf",
            "$leaf - $leaf * $leaf",
            "-$leaf * 2.0",
            "fmaxf($leaf, $leaf)",
            "fabsf($leaf)",
            "($test ? $leaf : $leaf + $leaf)",
            "fold($leaf, m + 4)",
            "scaled<2>($leaf)",
            "$leaf + ($integer & 7)",
            *(() if self.is_exact else rounding),
        )

    def test(self):
        return self.pick(
            "i $compare 40",
            "i $compare n - 9",
            "i $compare n / 2",
            "i - $small $compare n - 20",
            "i + (m - 3) * 2u $compare n",
            "$integer $compare $atom",
            "$position $compare $small",
            "$leaf < 3.0f",
            "$leaf >= 0.0f",
            "$leaf $compare $element",
            "m $compare 2",
        )

    def condition(self):
        return self.pick("$test", "$test", "$test", "!($test)", "($test && $test)", "($test || $test)")
