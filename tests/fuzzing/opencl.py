"""Writes the same kernels in OpenCL C, and what only OpenCL has: vector values and swizzles."""

import re

from fuzzing.cooperation import Blocks

_QUERIES = {
    "threadIdx": "local_id",
    "blockIdx": "group_id",
    "blockDim": "local_size",
    "gridDim": "num_groups",
}
_SPELLINGS = {
    r"blockIdx\.(.) \* blockDim\.\1 \+ threadIdx\.\1": r"get_global_id(.\1)",
    r"gridDim\.(.) \* blockDim\.\1": r"get_global_size(.\1)",
    **{rf"{name}\.(.)": rf"get_{query}(.\1)" for name, query in _QUERIES.items()},
    **{rf"\(\.{axis}\)": f"({number})" for number, axis in enumerate("xyz")},
    r"__global__": "__kernel",
    r"__device__ ": "",
    r"__shared__": "__local",
    r"__restrict__": "restrict",
    r"__syncthreads\(\)": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    r"__ldg\(&": "(",
    r"atomic([A-Z]\w+)": lambda found: f"atomic_{found[1].lower()}",
    r"\b(fmin|fmax|fabs|floor|rint|sqrt)f\b": r"\1",
    r"\* 2\.0\b": "* 2.0f",
    r"make_(float\d)": r"(\1)",
    r"reinterpret_cast<([^>]+)>\((\w+)\)": r"((\1)\2)",
    r"order\(u,": "order(&u,",
    r"scaled<2>": "scaled",
    r"\b((const )?(float\d?|int|Body) \*(?!low|high|values|upper|pool))": r"__global \1",
    r"float \*(values|upper|pool)": r"__local \g<0>",
}
# In place of those that need C++.
HELPERS = {
    "scaled": "float scaled(float v) { return v * 2; }",
    "order": """void order(float *low, float *high) {
        if (*low <= *high) return;
        float spare = *low;
        *low = *high;
        *high = spare;
        }""",
    "Pair": "typedef struct { float low, high; } Pair;",
}
_SWIZZLES = {
    2: ("xy", "yx", "s01", "lo", "hi", "even", "odd", "zw", "wx"),
    4: ("wzyx", "s0123", "yxwz", "zwxy"),
}


def in_opencl(text):
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return text


class OpenCl(Blocks):
    def function(self):
        """A runtime may round the others in one way for a vector of work-items, and in another for one."""
        return self.pick("floorf", "rintf", "sqrtf")

    def modern(self):
        return self.pick(self.switch, self.switch, self.forward_jump, self.backward_jump)

    def structure(self):
        name = self.fresh("pair")
        text = self.write(
            "Pair $name = {$leaf, $leaf};\n$variable = limit($name.high - $name.low);", name=name
        )
        self.declare(f"{name}.low", f"{name}.high")
        return text

    def memory(self):
        return self.pick(super().memory, super().memory, lambda: self.inside(self.swizzles))

    def four(self):
        return self.pick(
            "(float4)($leaf, $leaf, $leaf, 1.0f)",
            "(float4)($leaf)",
            "vload4(i, table)",
            "vload4(0, x + AT(i) - $small)",
            "((const float4 *)table)[i]",
            "vload8(i, table).$half",
            "(float4)(vload2(i, table), q[i].yx)",
            "(float4)(vload3(i, table), $leaf)",
            "q[i].xyxy",
            half=self.choose("lo", "hi", "odd", "s7310"),
        )

    def swizzles(self):
        name, count = self.fresh("quad"), int(self.vector[-1])
        stores = ("vstore$count($name.$whole, i, w);",) * (self.row_owner == "vector")
        bound = {"name": name, "count": count, "whole": self.choose(*_SWIZZLES[count])}
        bound |= {"one": self.choose(*_SWIZZLES[2]), "other": self.choose(*_SWIZZLES[2], "xx")}
        lines = [self.write("float4 $name = $four;", **bound)]
        for _ in range(self.choose(1, 2)):
            lines.append(
                self.pick(
                    "$name.$one = $name.$other;",
                    "$name = $name.wzyx;",
                    "$name = clamp($name * $leaf + $four, -20.0f, 20.0f);",
                    "$name.$one += $name.$other;\n$name = fmax(fmin($name, 20.0f), -20.0f);",
                    "$name = $name < $four ? -$name : $name.yzwx;",
                    "$name = select($name, $four, isgreater($name, (float4)(1.0f)));",
                    "if (any($name > 3.0f)) $name.s3 = $leaf;",
                    **bound,
                )
            )
        endings = "q[i] = $name.$whole;", "q[i].yx = $name.$other;", "$variable = $name.$other.y;", *stores
        lines.append(self.pick(*endings, **bound))
        self.declare(f"{name}.x", f"{name}.s2")
        return "\n".join(lines)
