"""Writes the loop nests that the memory optimiser rearranges.

Every index and guard is also Python, and each access is noted with the tests around it. `placements.py`
works out from those how large each buffer must be, and which buffers may overlap.
"""

import re
from contextlib import contextmanager
from typing import NamedTuple

from fuzzing.expressions import Chooser

RECORDS = {"float4": "xyzw", "float2": "xy", "Body": "xyz"}


class Access(NamedTuple):
    buffer: str
    index: str  # In scalars.
    tests: tuple[str, ...]
    is_store: bool


class Nests(Chooser):
    """Thread (i, j, h) has rows i < n and columns j < m, and k < l walks the depth.

    `ld` is longer than all three. a, b, x and r are read; y, z and t are written too.
    """

    def __init__(self, draw, is_exact):
        super().__init__(draw)
        self.is_exact, self.accesses, self.tests, self.serial = is_exact, [], (), 0
        self.type = self.choose("int", "int", "int", "unsigned", "size_t")
        self.record = self.choose(*RECORDS)
        self.is_guarded, self.batch, self.openings = not self.one_in(10), "", []

    @contextmanager
    def where(self, *tests):
        outer, self.tests = self.tests, (*self.tests, *tests)
        yield
        self.tests = outer

    def fresh(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def at(self, buffer, index, is_store=False):
        index = self.batch * (buffer != "x") + index
        self.accesses.append(Access(buffer, index, self.tests, is_store))
        return f"{buffer}[{index}]"

    def member(self, buffer, index, is_store=False):
        members = RECORDS[self.record]
        last = f"({index}) * {len(members)} + {len(members) - 1}"  # The buffer holds whole records.
        chosen = self.below(len(members))
        self.accesses.append(Access(buffer, last, self.tests, False))
        self.accesses.append(Access(buffer, f"({index}) * {len(members)} + {chosen}", self.tests, is_store))
        return f"{buffer}[{index}].{members[chosen]}"

    def matrix(self, buffer, row, column, pitch):
        """An element that is read. Its column need not stay in its row."""
        pitch = self.choose(pitch, pitch, pitch, "ld", f"({pitch} + 1)")
        index = self.choose(*[f"{row} * {pitch} + {column}"] * 3, f"{column} + {pitch} * {row}")
        if row != "k" and self.one_in(6):  # Through a pointer to its row.
            self.at(buffer, index)
            self.openings.append(
                f"const float *{(name := self.fresh('row'))} = {buffer} + {self.batch}{row} * {pitch};"
            )
            return f"{name}[{column}]"
        return self.at(buffer, index + self.choose(*[""] * 8, " + 1", " + lo"))

    def own(self, is_store=True):
        return self.at("y", self.cell, is_store)

    def loop(self, write, thread="i"):
        """A loop over k. `write` gives its body."""
        start = self.choose(*["0"] * 8, "1", "lo", thread, f"{thread} + 1")
        plain = ["k < l"] * 8 + ["k + 1 < l", "k <= l", "k < m", f"k <= {thread}", f"k < {thread}"]
        test, step = self.choose(*plain), self.choose(*["1"] * 10, "2", "3", "s")
        type_ = self.choose("int", self.type)
        header = f"for ({type_} k = {start}; {test}; {'k++' if step == '1' else f'k += {step}'})"
        tests = f"k >= {start}", test, f"(k - ({start})) % {step} == 0"
        if self.one_in(12):
            header, tests = self.choose(
                ("for (int k = l - 1; k >= 0; --k)", ("k < l",)), ("for (int k = 0; k != l; ++k)", ("k < l",))
            )
        with self.where(*tests):
            text = f"{self.choose(*[''] * 9, '#pragma unroll 4')}\n{header} {{\n{write()}\n}}"
        return f"for (int e = 0; e < 2; ++e) {{\n{text}\n}}" if self.one_in(12) else text

    def addition(self, total, term, operand):
        """One iteration's work. `total` writes the place that is added to."""

        def tested():
            test = self.choose("k % 3 != 1", "k != i", "k < i", "k > lo")
            with self.where(test):
                return f"if ({test}) {total()} += {term()};"

        def plain():
            return f"{total()} += {term()};"

        return self.choose(
            *[plain] * 8,
            lambda: f"{total()} += alpha * {term()};",
            lambda: f"{total()} = {total()} - {term()};",
            lambda: f"{total()} = fmaxf({total()}, {term()});",
            lambda: f"float gap = {operand()} - {operand()};\n{total()} += gap * gap;",
            lambda: f"{plain()}\n{plain()}",
            lambda: f"{plain()}\nv += {operand()};",
            lambda: f"{total()} = {term()} - {total()};",
            lambda: f"if ({operand()} > 0.0f) {plain()}",
            lambda: f"if ({operand()} > 1.5f) {self.choose('break', 'continue', 'return')};\n{plain()}",
            lambda: f"v = {term()};\n{total()} += v;",
            tested,
        )()

    def reduction(self, term, operand):
        """Into a variable, or into the thread's own element."""
        if self.one_in(3):
            start = self.choose("", "{} = 0.0f;", "{} *= alpha;").format(self.own())
            return f"{start}\n{self.loop(lambda: self.addition(self.own, term, operand))}"
        total = self.fresh("sum")
        start = self.choose(*[lambda: "0.0f"] * 3, lambda: "1.0f", lambda: self.own(False))()
        work = self.loop(lambda: self.addition(lambda: total, term, operand))
        ending = self.choose(
            "{0} = {1};", "{0} += {1};", "{0} = alpha * {1} + {0};", "if ({1} > 0.0f) {0} = {1};"
        )
        return f"float {total} = {start};\n{work}\n{ending.format(self.own(), total)}"

    def kernel(self, kind):
        """Its body; and for each axis of the grid, the thread's variable and what it starts from."""
        is_flat = kind in ("rows", "records", "windows")
        variables = "i" if is_flat else self.choose("ji", "ij", "ji", "ij", "jih")
        self.is_swapped = variables == "ij"  # Neighbouring threads then have rows, and not columns.
        self.batch = "h * ld * ld + " * ("h" in variables)
        starts = {name: self.choose(*["0"] * 7, "1", "lo") if self.is_guarded else "0" for name in variables}
        guards = [] if not self.is_guarded else ["i < n"] if is_flat else ["i < n", "j < m"]
        extras = [
            "i > 0",
            "i + 1 < n",
            "i != 3",
            "i % 2 == 0",
            *["j <= i", "j > i", "j >= lo"] * (not is_flat),
        ]
        guards += [self.choose(*extras)] if self.one_in(4) else []
        is_strided = is_flat and self.is_guarded and self.one_in(8)
        with self.where(*guards):
            work = getattr(self, kind)()
        work = "\n".join([*self.openings, work])
        work = f"float v = 0.0f;\n{work}" if re.search(r"\bv\b", work) else work
        lines = [
            f"{self.type} {name} = {self.position(axis)}{f' + {start}' * (start != '0')};"
            for axis, (name, start) in zip("xyz", starts.items(), strict=False)
        ]
        test = " && ".join(guards)
        if is_strided:
            lines.append(f"for (; i < n; i += gridDim.x * blockDim.x) {{\nif ({test}) {{\n{work}\n}}\n}}")
        elif guards:
            nested = "".join(f"if ({guard}) {{\n" for guard in guards) + work + "\n}" * len(guards)
            lines.append(
                self.choose(f"if ({test}) {{\n{work}\n}}", f"if (!({test})) return;\n{work}", nested)
            )
        else:
            lines.append(work)
        return "\n".join(lines), starts, is_strided

    def position(self, axis):
        usual = "blockIdx.? * blockDim.? + threadIdx.?"
        return self.choose(usual, usual, "threadIdx.? + blockDim.? * blockIdx.?").replace("?", axis)
