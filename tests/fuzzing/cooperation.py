"""Writes what the threads of a warp or of a block do together.

Each thread owns one element of a shared array. An array is read freely only between two barriers, where
nothing writes it. Barriers stand only where the whole block goes the same way, and warp operations where
the whole warp does.
"""

from dataclasses import dataclass

from fuzzing.statements import Statements

FULL = "0xffffffff"


@dataclass(frozen=True)
class Shared:
    name: str
    element: str  # A format string that gives the element of the thread with some rank.
    own: str
    others: tuple[str, ...] = ()

    def at(self, rank):
        return self.element.format(rank)

    @property
    def is_plain(self):
        return self.element == f"{self.name}[{{}}]" and self.name != "live"


def _flat(name, offset=""):
    return Shared(name, f"{name}[{{}}{offset}]", f"{name}[t{offset}]")


FLAT = (
    _flat("first"),
    _flat("second"),
    _flat("padded", " + 3"),
    _flat("live"),
    _flat("pool"),
    _flat("upper"),
)
TILE = Shared(
    "tile",
    "tile[({0}) / blockDim.x][({0}) % blockDim.x]",
    "tile[ty][threadIdx.x]",
    (
        "tile[ty][$step % blockDim.x]",
        "tile[$step % rows][threadIdx.x]",
        "tile[threadIdx.x % rows][ty % blockDim.x]",
        "tile[rows - 1 - ty][threadIdx.x]",
        "tile[ty][min(threadIdx.x + 1, blockDim.x - 1)]",
    ),
)
# The lanes that take part, their mask, and a distance and a width that stay among them.
PARTS = (
    ("lane < 16", "0xffff", 8, 16),
    ("lane >= 16", "0xffff0000", 1, 16),
    ("lane / 8 == 1", "0xff00", 4, 8),
    ("lane < 4", "0xf", 2, 4),
    ("lane < 2", "0x3", 1, 2),
    ("lane & 1", "0xaaaaaaaa", 2, None),
    ("lane < 20", "0xfffff", 3, 4),
)


class Warps(Statements):
    has_groups = False

    def agreed_exit(self, test):
        """All the threads that wait for each other leave a loop together."""
        return self.pick("", f"if ({test}) break;\n", f"if ({test}) continue;\n")

    def agreed_loop(self, write, bound, test):
        k = self.fresh("k")
        with self.within(counters=(*self.scope.counters, k)):
            body = self.agreed_exit(test) + self.braced(write) + "\n" + self.agreed_exit(f"{k} == m")
        return self.write(f"for (int {k} = 0; {k} < {bound}; ++{k}) {{\n{body}}}")

    def agreed_branch(self, write, test):
        then = f"if ({self.write(test)}) {self.braced(write)}"
        return self.pick(then, lambda: f"{then} else {self.braced(write)}")

    def warp_test(self):
        return self.pick("warp $compare 1", "m $compare 2", "warp % 2 == 0", "x[warp] > 0.0f", "t < 32")

    def warp_statement(self):
        nested = (
            lambda: self.agreed_branch(self.warp_statement, "$warp_test"),
            lambda: self.agreed_loop(self.warp_statement, self.pick("m", "warp % 3 + 1"), "$warp_test"),
            self.warp_phase,
        )
        return self.pick(
            self.shuffle,
            self.shuffle,
            self.statement,
            self.statement,
            self.warp_reduction,
            self.partial_shuffle,
            self.vote,
            self.warp_row,
            *(nested if self.scope.depth > 0 else ()),
            *[self.group_operation] * 6 * self.has_groups,
        )

    def selector(self):
        """From 0 to 31."""
        return self.pick(
            "1",
            "$small",
            "16",
            "8",
            "31",
            "$step",
            "d",
            "lane / 2",
            "(lane + 1) % 32",
            "31 - lane",
            "$key",
            "p & 31",
        )

    def shuffled(self, value):
        kind = self.pick("", "_xor", "_down", "_up")
        width = self.pick("", "", "", ", 32", ", 16", ", 8", ", 4", ", 2")
        selector = self.pick("$selector", "$selector", "lane - 3", "37") if kind == "" else self.selector()
        return f"__shfl{kind}_sync({FULL}, {value}, {selector}{width})"

    def shuffle(self):
        return self.pick(
            lambda: f"{self.variable()} = {self.shuffled(self.leaf())};",
            lambda: f"{self.variable()} = limit({self.leaf()} + {self.shuffled(self.value())});",
            lambda: f"p = {self.shuffled(self.integer())} % 50;",
        )

    def warp_reduction(self):
        return self.pick(
            "$name = limit(warp_sum($leaf));",
            "for (int h = 16; h > 0; h /= 2) $name = limit($name + __shfl_down_sync($full, $name, h));",
            "#pragma unroll\nfor (int h = 1; h < 32; h <<= 1)\n"
            "$name = fmaxf($name, __shfl_xor_sync($full, $name, h));",
            "for (int h = 1; h < $width; h *= 2) {\nfloat below = __shfl_up_sync($full, $name, h, $width);\n"
            "if (lane % $width >= h) $name = limit($name + below);\n}",
            name=self.choose("u", "v"),
            width=self.choose(32, 16, 4),
            full=FULL,
        )

    def partial_shuffle(self):
        test, mask, distance, width = self.choose(*PARTS)
        segmented = f"if ({test}) $variable = __shfl_down_sync({mask}, $leaf, {distance}, {width});"
        return self.pick(
            f"if ({test}) $variable = __shfl_xor_sync({mask}, $leaf, {distance});",
            f"if ({test}) p += __popc(__ballot_sync({mask}, $test));",
            "bool $joins = $test;\nunsigned $voters = __ballot_sync($full, $joins);\n"
            "if ($joins) $variable = __shfl_sync($voters, $leaf, __ffs($voters) - 1);",
            *[segmented] * bool(width),
            joins=self.fresh("joins"),
            voters=self.fresh("voters"),
            full=FULL,
        )

    def vote(self):
        nested = (lambda: self.agreed_branch(self.warp_statement, f"__any_sync({FULL}, $test)"),)
        return self.pick(
            f"p += __any_sync({FULL}, $test);",
            f"p -= __all_sync({FULL}, $test);",
            f"p = __ballot_sync({FULL}, $test) % 47;",
            f"p = __popc(__ballot_sync({FULL}, $test) & ((1u << lane) - 1));",
            "__syncwarp();",
            "if ($warp_test) return;",
            *(nested if self.scope.depth > 0 else ()),
        )

    def warp_row(self):
        j = self.fresh("j")
        index = f"(block_rank * (T / 32) + warp) * c + {j}"
        header = f"for (int {j} = lane; {j} < c; {j} += 32)"
        return self.row_loop(header, index, index if self.row_owner == "warp" else None)

    def warp_phase(self):
        if not self.scope.owned:
            return self.shuffle()
        array = self.choose(*self.scope.owned)
        ranks = "(t ^ 1)", "warp * 32", f"warp * 32 + (lane + {self.small()}) % 32", "(t | 31)"
        return self.phase(array, [*map(array.at, ranks)], "__syncwarp();", self.warp_statement)

    def phase(self, array, elements, barrier, write):
        """The threads read each other's elements."""
        scope = self.scope
        owned = tuple(other for other in scope.owned if other is not array)
        with self.within(owned=owned, readable=(*scope.readable, *elements)):
            first = self.write("$variable = $element;", element=self.pick(*elements))
            rest = self.braced(write) if scope.depth > 0 else ""
        return self.write(f"{array.own} = $value;\n{barrier}\n{first}\n{rest}\n{barrier}")

    def group_operation(self):
        return self.pick(
            "$variable = team.shfl_xor($leaf, 1);",
            "$variable = team.shfl_down($leaf, $step % team.size());",
            "$variable = team.shfl_up($leaf, 2);",
            "$variable = team.shfl($leaf, team.size() - 1 - team.thread_rank());",
            "$variable = limit(cg::reduce(team, $leaf, cg::plus<float>()));",
            "$variable = cg::reduce(team, $leaf, cg::greater<float>());",
            "p = cg::reduce(team, $integer, cg::less<int>()) % 50;",
            "p += team.any($test) + team.meta_group_rank();",
            "p = team.ballot($test) % 47;",
            "team.sync();",
        )


class Blocks(Warps):
    has_warps = False
    is_contiguous = True  # Whether `i - t` is the first element of the block.

    def barrier(self):
        return self.pick("__syncthreads();", *("block.sync();", "cg::sync(block);") * self.has_groups)

    def block_test(self):
        return self.pick(
            "m $compare 2", "blockIdx.x $compare 1", "keys[block_rank % n] > 1", "x[block_rank] > 0.0f"
        )

    def block_statement(self):
        nested = (
            lambda: self.agreed_branch(self.block_statement, "$block_test"),
            lambda: self.agreed_loop(self.block_statement, self.pick("2", "m", "keys[0]"), "$block_test"),
            self.broadcast,
        )
        on_arrays = (
            self.block_phase,
            self.block_phase,
            self.block_phase,
            self.permutation,
            self.tree,
            self.tree,
        )
        return self.pick(
            *(on_arrays if self.scope.owned else ()),
            self.statement,
            self.statement,
            self.exit,
            self.miscellany,
            self.miscellany,
            *(nested if self.scope.depth > 0 else ()),
            *[self.warp_statement] * 5 * self.has_warps,
        )

    def miscellany(self):
        return self.pick(
            "$barrier", "if ($block_test) return;", self.block_row, self.histogram, self.global_phase
        )

    def rank(self):
        """Of any thread in the block."""
        return self.pick(
            "0",
            "T - 1 - t",
            "(t + $small) % T",
            "max((int)t - 1, 0)",
            "min((int)t + $step, T - 1)",
            "t / $divisor",
            "t % $divisor",
            "(t & ~3)",
            "$step",
            "wrap($integer, T)",
        )

    def block_phase(self):
        array = self.choose(*self.scope.owned)
        elements = array.others or [array.at(self.rank()), array.at(self.rank())]
        return self.phase(array, elements, "$barrier", self.block_statement)

    def permutation(self):
        array, name = self.choose(*self.scope.owned), self.fresh("moved")
        rank = self.pick("T - 1 - t", "(t + $small) % T", "(t + d) % T")
        return self.write(f"float {name} = $value;\n$barrier\n{array.at(rank)} = {name};\n$barrier")

    def tree(self):
        """A reduction or a scan, whose result every thread then reads."""
        array = self.choose(*self.scope.owned)
        at, combine = array.at, self.choose("limit({} + {})", "fmaxf({}, {})")

        def level(header, test, target, source):
            work = f"{at(target)} = {combine.format(at(target), at(source))};"
            return f"for (int h = {header}) {{\nif ({test}) {work}\n$barrier\n}}"

        def two_steps(header, test, source, barrier):
            reading = f"float other = 0;\nif ({test}) other = {at(source)};"
            writing = f"if ({test}) {at('t')} = {combine.format(at('t'), 'other')};"
            return f"for (int h = {header}) {{\n{reading}\n{barrier}\n{writing}\n{barrier}\n}}"

        rising = "1; h < T; h *= 2"
        last_warp = two_steps("16; h > 0; h /= 2", "t < h", "t + h", "__syncwarp();")
        work = self.choose(
            level("T / 2; h > 0; h >>= 1", "t < h", "t", "t + h"),
            level("128; h > 0; h /= 2", "t < h && t + h < T", "t", "t + h"),
            level(rising, "t % (2 * h) == 0 && t + h < T", "t", "t + h"),
            level(rising, "2 * h * t + h < T", "2 * h * t", "2 * h * t + h"),
            level(rising, "h * (2 * t + 2) <= T", "h * (2 * t + 2) - 1", "h * (2 * t + 1) - 1"),
            two_steps(rising, "t >= h", "t - h", "$barrier"),
            *[f"rotate_block({array.name}, t, T);"] * array.is_plain,
            *[f"if (t < 32) {{\n{last_warp}\n}}\n$barrier"] * self.has_warps,
        )
        result = at(self.pick("0", "t", "T - 1"))
        return self.write(
            f"{array.own} = $value;\n$barrier\n{work}\n{self.choose('u', 'v')} = {result};\n$barrier"
        )

    def broadcast(self):
        """The block goes one way or another by what one of its threads found."""
        name = self.fresh("agreed")
        setup = self.write(
            f"if (t == $step) pivot = $value;\n$barrier\nconst float {name} = pivot;\n$barrier\n"
        )
        return setup + self.agreed_branch(self.block_statement, f"{name} > 0.0f")

    def block_row(self):
        j = self.fresh("j")
        index, header = f"block_rank * c + {j}", f"for (int {j} = t; {j} < c; {j} += T)"
        return self.row_loop(header, index, index if self.row_owner == "block" else None)

    def histogram(self):
        return self.write("atomicAdd(&bins[$integer & 3], 1);\n$barrier\np = bins[$step & 3] % 50;\n$barrier")

    def global_phase(self):
        """The threads of a block read each other's elements of `y`."""
        if not self.is_contiguous:
            return self.barrier()
        other = f"(int)i - (int)t + (int)({self.rank()})"
        return self.write(f"$store\n$barrier\nif ({other} < n) u = y[{other}];\n$barrier")
