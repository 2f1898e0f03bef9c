"""What a thread of a loop nest does. Each method is one kind of kernel."""

import re

from fuzzing.nests import Nests


class Patterns(Nests):
    def rows(self):
        """Each thread walks a row, or a column."""
        self.cell = self.choose("i", "i", "i", "i + lo", "i * 2", "i * ld", "n - 1 - i")
        line = self.choose("i * ld + {}", "i * ld + {}", "({}) * ld + i")

        def walked():
            buffer = self.choose("a", "a", "b")
            return (
                self.matrix(buffer, "k", "i", "n") if self.one_in(6) else self.matrix(buffer, "i", "k", "l")
            )

        def shared():
            return self.at("x", self.choose("k", "k", "k", "k + 1", "2 * k", "k + i", "lo"))

        def term():
            return self.choose(
                *[lambda: f"{walked()} * {shared()}"] * 4,
                walked,
                lambda: f"{walked()} * {walked()}",
                lambda: f"{self.member('r', self.choose('k', 'i * l + k'))} * {walked()}",
            )()

        def mapped():
            def carried():
                with self.where("k > 0"):
                    return f"if (k > 0) {cell()} = {self.at('z', line.format('k - 1'))} + {walked()};"

            def cell():
                return self.at("z", line.format("k"), True)

            return self.choose(
                lambda: f"{cell()} = {term()};",
                lambda: f"{cell()} += {term()};",
                lambda: f"{cell()} = {walked()} - {self.own(False)};",
                lambda: f"v += {walked()};\n{cell()} = v;",
                carried,
            )()

        def summed():
            return self.reduction(term, self.choose(walked, walked, shared))

        return self.choose(
            *[summed] * 5,
            lambda: self.loop(mapped),
            lambda: f"{summed()}\n{self.loop(mapped)}",
            lambda: f"{summed()}\n{summed()}",
        )()

    def windows(self):
        """Each thread slides along a line of its own, and loads what it or an earlier iteration has."""
        self.cell = "i"
        line = self.choose("i * ld + {}", "i * ld + {}", "({}) * ld + i")

        def element(buffer, is_store=False):
            return self.at(buffer, line.format(self.choose("k", "k + 1", "k + 2", "k + 1")), is_store)

        def source():
            return self.choose(
                *[lambda: element("a")] * 3,
                *[lambda: element("z")] * 2,
                lambda: self.at("x", self.choose("i", "0", "k", "k + 1")),
                lambda: self.at("z", line.format("lo")),
                lambda: self.own(False),
            )()

        def statement():
            target = self.choose(*[lambda: element("z", True)] * 3, self.own)
            guard = self.choose(
                *[lambda: ""] * 6, lambda: "if (k % 2 == 0) ", lambda: f"if ({source()} > 0.0f) "
            )
            value = self.choose("{} - {}", "fmaxf({}, -{})", "fminf({}, 2.0f) * fminf(fabsf({}), 1.0f)")
            return f"{guard()}{target()} = {value.format(source(), source())};"

        return self.loop(lambda: "\n".join(statement() for _ in range(self.choose(1, 1, 2, 3))))

    def products(self):
        self.cell = self.choose("i * m + j", "i * m + j", "i * ld + j + lo", "j * n + i")

        def left():
            return self.matrix("a", "k", "i", "n") if self.one_in(4) else self.matrix("a", "i", "k", "l")

        def right():
            buffer = self.choose("b", "b", "a")
            return (
                self.matrix(buffer, "j", "k", "l") if self.one_in(3) else self.matrix(buffer, "k", "j", "m")
            )

        def term():
            return self.choose(
                *[lambda: f"{left()} * {right()}"] * 6,
                lambda: f"{left()} * {right()} + {right()} * {left()}",
                lambda: f"{left()} * {self.at('x', 'k')} * {right()}",
                lambda: f"fminf({left()}, {right()})",
            )()

        def summed():
            work = self.reduction(term, self.choose(left, right))
            return f"{work}\n{self.at('z', self.cell, True)} = v;" if re.search(r"\bv\b", work) else work

        return self.choose(*[summed] * 7, lambda: f"{summed()}\n{summed()}")()

    def moves(self):
        """Transposes and stencils."""
        self.cell = self.choose("i * m + j", "j * n + i", "j * n + i", "j * ld + i + lo", "i * ld + j")
        self.cell = "i * m + j" if self.is_swapped and not self.one_in(3) else self.cell
        is_turned, pitch = self.one_in(4), self.choose("m", "m", "ld", "n")

        def near(row, column, buffer="a"):
            row, column = (column, row) if is_turned else (row, column)
            return self.at(buffer, f"{row} * {pitch} + {column}")

        def neighbour():
            if self.one_in(6):
                return near("i", "min(j + 1, m - 1)").replace("min(j", "min((int)j")
            row, column, test = self.choose(
                ("i", "j", ""),
                ("i", "j + 1", ""),
                ("(i + 1)", "j", ""),
                ("(i + 1)", "j + 2", ""),
                ("i", "j - 1", "j > 0"),
                ("(i - 1)", "j", "i > 0"),
                ("i", "j + 1", "j + 1 < m"),
            )
            with self.where(*filter(None, [test])):
                element = near(row, f"({column})")
            return f"({test} ? {element} : 1.0f)" if test else element

        def window():
            with self.where("k < 3", "e < 2"):
                work = f"v += {near('(i + k)', '(j + e)')} * {self.at('x', 'k * 2 + e')};"
            return f"for (int k = 0; k < 3; ++k)\nfor (int e = 0; e < 2; ++e) {work}\n{self.own()} = v;"

        def value():
            return self.choose(
                *[lambda: near("i", "j")] * 4,
                lambda: f"alpha * {near('i', 'j')} + {self.matrix('b', 'j', 'i', 'n')}",
                lambda: f"{near('i', 'j')} * {self.at('x', 'i')} - {self.at('x', 'j')}",
                lambda: " + ".join(neighbour() for _ in range(self.choose(2, 3, 5))),
                lambda: f"{near('i', 'j')} * {near('i', 'j')} - {neighbour()}",
            )()

        def stored():
            return f"{self.own()} {self.choose('=', '=', '=', '+=')} {value()};"

        return self.choose(
            *[stored] * 5,
            window,
            lambda: f"{stored()}\n{self.at('z', self.choose('i * m + j', 'j * n + i'), True)} = {value()};",
            lambda: f"if ({near('i', 'j')} > 0.0f) {stored()}",
        )()

    def records(self):
        """Each thread has a few neighbouring elements, and loads and stores them in any order."""
        count = self.choose(4, 2, 3, 4, 8, 6)
        start = self.choose(*[f"i * {count}"] * 4, f"{count} * i + lo", f"i * {count} + 1", "i * ld")
        self.cell = f"{start} + 0"

        def field(buffer, is_store=False, number=None):
            return self.at(buffer, f"{start} + {self.below(count) if number is None else number}", is_store)

        def source():
            return self.choose(
                *[lambda: field("a")] * 3,
                lambda: field("y"),
                lambda: field("b"),
                lambda: self.member("r", self.choose("i", "i", "i + 1", "lo")),
                lambda: self.member("t", "i"),
                lambda: self.at("x", self.choose("0", "1", "lo", "i", "i + 1")),
                lambda: "v",
            )()

        def target():
            return self.choose(
                *[lambda: field("y", True)] * 2, lambda: self.member("t", "i", True), lambda: "v"
            )()

        def assignment():
            value = f"{source()} {self.choose('+', '-', '*')} {source()}"
            return f"{target()} {self.choose('=', '=', '+=')} {value};"

        def whole():
            order = self.choose(range(count), range(count)[::-1], range(1, count), range(0, count, 2))
            shift = self.choose(0, 0, 1)
            return "\n".join(
                f"{field('y', True, one)} = alpha * {field(buffer, False, (one + shift) % count)};"
                for buffer in [self.choose("a", "a", "y")]
                for one in order
            )

        def statement():
            return self.choose(
                assignment,
                assignment,
                whole,
                lambda: f"v += {' + '.join(field('a', False, one) for one in range(count))};",
                lambda: f"if ({source()} > 0.0f) {self.choose(assignment, lambda: 'return;')()}",
                lambda: self.loop(lambda: f"{field('y', True)} += {source()} * {self.at('x', 'k')};"),
            )()

        work = "\n".join(statement() for _ in range(self.choose(1, 2, 3, 5)))
        return f"{work}\n{self.at('z', 'i', True)} = v + {field('a')};"
