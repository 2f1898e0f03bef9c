"""Random loops that one thread walks, over buffers that overlap in every way."""

import numpy as np
import pytest
from harness import convert, entry, launch, uniform
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

KERNELS = 12

ELEMENTS = st.builds(
    "{}[row + {}]".format,
    st.sampled_from("abc"),
    st.sampled_from(["j", "j", "j", "j + 1", "j - 2", "3", "2 * j"]),
)
VALUES = st.one_of(ELEMENTS, st.builds("({} {} {})".format, ELEMENTS, st.sampled_from("+-"), ELEMENTS))
PLAIN = st.one_of(
    st.builds("{} = {} * 0.5f;".format, ELEMENTS, VALUES),
    st.builds("{} += {} * 0.25f;".format, ELEMENTS, VALUES),
    st.builds("sum = sum * 0.5f + {};".format, VALUES),
)
STATEMENTS = st.one_of(PLAIN, PLAIN, st.builds("if ({} > 0) {}".format, VALUES, PLAIN))
LOOPS = st.builds(
    "for ({} j = 2; j {} n; ++j) {{ {} }}".format,
    st.sampled_from(["int", "unsigned", "long"]),
    st.sampled_from(["<", "<="]),
    st.lists(STATEMENTS, min_size=1, max_size=3).map(" ".join),
)
STARTS = st.tuples(*[st.sampled_from([0, 0, 1, 6, 7, 8, 9, 128, 256])] * 3)


def memory_after(result, name, starts, n):
    memory, total = uniform(400), np.zeros(1, np.float32)
    launch(result, 1, 1, *(memory[start:] for start in starts), total, n, name=name)
    return memory.tobytes(), total.tobytes()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The recursion limit")
def test_packed_iterations_give_the_same_bits():
    packed_kernels = []

    @settings(
        max_examples=4,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.tuples(LOOPS, STARTS, st.integers(9, 45)), min_size=KERNELS, max_size=KERNELS))
    def agree(cases):
        source = "".join(
            f"""__global__ void k{number}(float *a, float *b, float *c, float *total, int n) {{
              int row = threadIdx.x * n; float sum = 0; {loop} *total = sum;
            }}\n"""
            for number, (loop, _, _) in enumerate(cases)
        )
        packed, scalar = (
            convert(source, pack=pack, storage="float", memory="never") for pack in ("auto", "never")
        )
        for number, (_, starts, n) in enumerate(cases):
            if entry(packed, name := f"k{number}")["width"] > 1:
                packed_kernels.append(name)
                assert memory_after(packed, name, starts, n) == memory_after(scalar, name, starts, n)

    agree()
    assert len(packed_kernels) > KERNELS
