"""Writes what one thread does by itself. It stores only to elements that no other thread uses."""

from dataclasses import replace

from fuzzing.expressions import Expressions

MOST_STATEMENTS = 7  # A rare large kernel would cost more than it finds.
LOOP_EXITS = ("break", "continue") * 2


class Statements(Expressions):
    def __init__(self, draw, is_exact):
        super().__init__(draw, is_exact)
        self.room = MOST_STATEMENTS
        self.vector = self.choose("float2", "float4")
        self.row_owner = "thread"  # How the elements of `w` are shared out: a kernel has only one way.

    def sequence(self, write, odds=(20, 2, 3)):
        """Up to one statement for each of `odds`."""

        def line():
            self.room -= 1
            return write() + "\n"

        return "".join(self.optional(count, line) for count in odds if self.room > 0)

    def braced(self, write, **changes):
        with self.within(depth=self.scope.depth - 1, **changes):
            return f"{{\n{self.sequence(write, (20, 2))}}}"

    def block(self, **changes):
        return self.braced(self.statement, **changes)

    def declare(self, *floats):
        self.scope = replace(self.scope, floats=(*self.scope.floats, *floats))

    def inside(self, write):
        """Guards what needs `i < n`."""
        if self.scope.is_inside:
            return write()
        with self.within(is_inside=True):
            return f"if (i < n) {{\n{write()}\n}}"

    def statement(self):
        nested = (self.branch, self.branch, self.branch, self.loop, self.loop, self.modern)
        return self.pick(
            self.store,
            self.store,
            "$variable = $value;",
            "$variable = $value;",
            self.declaration,
            self.exit,
            self.bookkeeping,
            self.memory,
            self.memory,
            *(nested if self.scope.depth > 0 else ()),
        )

    def store(self):
        def write():
            cell = self.pick(*self.scope.cells or ("u",))
            return self.pick("$cell = $value;", "$cell = $value;", "$cell = limit($cell + $leaf);", cell=cell)

        return self.inside(write)

    def declaration(self):
        name = self.fresh("t")
        text = self.write("float $name = $value;", name=name)
        self.declare(name)
        return text

    def exit(self):
        if not self.scope.exits:
            return self.store()
        return self.write("if ($condition) $jump;", jump=self.choose(*self.scope.exits))

    def bookkeeping(self):
        # Each part of `counts` has one kind of atomic, so that their order does not matter.
        return self.pick(
            "p++;",
            "p--;",
            "p = $integer % 50;",
            "p = $integer % 50;",
            "order(u, &v);",
            "order(u, &v);",
            "atomicAdd(&counts[$integer & 7], $atom);",
            "atomicAdd(counts, 1);",
            "atomicMax(&counts[8 + ($integer & 3)], $integer);",
            "atomicOr(&counts[12], 1 << ($integer & 15));",
        )

    def memory(self):
        return self.pick(
            self.local_array,
            self.structure,
            lambda: self.inside(self.vectors),
            lambda: self.inside(self.thread_row),
        )

    def local_array(self):
        name = self.fresh("held")
        text = self.pick(
            "float $name[4] = {$leaf, $leaf};",
            "float $name[4];\n#pragma unroll\nfor (int e = 0; e < 4; ++e) $name[e] = limit($leaf + e);",
            name=name,
        )
        text += self.write("\n$name[$step & 3] = $value;\n$variable = $name[$integer & 3];", name=name)
        self.declare(f"{name}[1]", f"{name}[p & 3]")
        return text

    def structure(self):
        name = self.fresh("pair")
        text = self.write("Pair $name = {$leaf, $leaf};\n", name=name) + self.pick(
            "$variable = $name.spread();",
            "$name.widen($leaf);",
            "$name = $name + Pair{$leaf, 1.0f};",
            name=name,
        )
        self.declare(f"{name}.low", f"{name}.high")
        return text

    def member(self):
        return self.choose(*"xyzw"[: int(self.vector[-1])])

    def vectors(self):
        name, casts = self.fresh("part"), ("reinterpret_cast<$type *>(w)[i]",) * (self.row_owner == "vector")
        sources = "q[i]", "reinterpret_cast<const $type *>(table)[i]", "((const $type *)table)[n - 1 - i]"
        source, target = (
            self.pick(*sources, *casts, type=self.vector),
            self.pick("q[i]", *casts, type=self.vector),
        )
        return self.pick(
            "q[i].$member = $value;",
            "$variable = q[i].$member;",
            "$type $name = $source;\n$name.$member = $value;\n$variable = $name.$member;\n$target = $name;",
            "$target = $source;",
            f"$target = make_$type({', '.join(['$leaf'] * int(self.vector[-1]))});",
            name=name,
            type=self.vector,
            source=source,
            target=target,
        )

    def thread_row(self):
        length, j = self.pick("d", "8", "5"), self.fresh("j")
        index = self.pick("i * $length + $j", "$j * n + i", length=length, j=j)
        written = self.pick("i * 16 + $j", "i * 16 + 15 - $j", j=j) if self.row_owner == "thread" else None
        return self.row_loop(f"for (int {j} = 0; {j} < {length}; ++{j})", index, written)

    def row_loop(self, header, index, written):
        """A sum, a maximum or a map over elements of `table`."""
        total, element = self.fresh("total"), f"table[{index}]"
        maps = ("w[$written] = $value;", "w[$written] = limit(w[$written] + $element);") if written else ()
        with self.within(readable=(*self.scope.readable, element)):
            work = self.pick(
                "$total += $element;",
                "$total = fmaxf($total, $value);",
                "if ($test) $total += $element;",
                *maps,
                total=total,
                element=element,
                written=written,
            )
        return self.write(f"float {total} = 0;\n{header} {{\n{work}\n}}\n$variable = limit({total});")

    def branch(self):
        return self.pick("if ($condition) $block", "if ($condition) $block else $block")

    def bound(self):
        """At most 4."""
        return self.pick("3", "m", "m", "$key", "(int)i % 4", "min(n - (int)i, 3)")

    def loop(self):
        k, bound, scope = self.fresh("k"), self.bound(), self.scope
        body = self.block(counters=(*scope.counters, k), exits=(*scope.exits, *LOOP_EXITS))
        return self.pick(
            "for (int $k = 0; $k < $bound; ++$k) $body",
            "for (int $k = 0; $k < $bound; ++$k) $body",
            "int $k;\nfor ($k = $bound; $k > 0; $k -= 2) $body\np += $k;",
            "int $k = 0;\nwhile ($k++ < $bound) $body",
            "int $k = 0;\ndo {\n++$k;\n$body\n} while ($k < $bound);",
            k=k,
            bound=bound,
            body=body,
        )

    def modern(self):
        return self.pick(
            self.switch, self.switch, self.forward_jump, self.backward_jump, self.closure, self.closure
        )

    def switch(self):
        subject, exits = self.write("$integer & 3"), (*self.scope.exits, "break")
        labels = self.choose(
            ("case 0:", "default:"), ("case 1:", "case 0:\ncase 3:"), ("default:", "case 2:")
        )
        arms = (label + " " + self.block(exits=exits) + self.pick("\nbreak;", "") for label in labels)
        return f"switch ({subject}) {{\n" + "\n".join(arms) + "\n}"

    def forward_jump(self):
        label = self.fresh("past")
        body = self.block(exits=(f"goto {label}",) * 3 + self.scope.exits)
        return self.write("if ($condition) goto $label;\n$body\n$label:;", label=label, body=body)

    def backward_jump(self):
        k, label = self.fresh("k"), self.fresh("again")
        return self.write("int $k = 0;\n$label: $block\nif (++$k < $bound) goto $label;", k=k, label=label)

    def closure(self):
        name = self.fresh("lambda")
        return self.pick(
            "auto $name = [=](float e) { return limit(e + $leaf); };\nu = $value;\n$variable = $name($leaf);",
            "auto $name = [&](float &e) { e = limit(e - $leaf); };\n$name(u);\n$name(v);",
            lambda: f"auto {name} = [&]() {self.block(exits=('return',))};\n{name}();",
            name=name,
        )
