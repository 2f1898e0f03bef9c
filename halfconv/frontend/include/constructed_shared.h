// On each line for which HALFCONV_CONSTRUCTED_<line> is HALFCONV_MARKED, `__shared__` is only a mark.
#define HALFCONV_MARKED , __attribute__((annotate("__shared__")))
#define HALFCONV_SECOND(first, second, ...) second
#define HALFCONV_CHOOSE(...) HALFCONV_SECOND(__VA_ARGS__)
#define HALFCONV_SHARED_AT(line) HALFCONV_CHOOSE(HALFCONV_CONSTRUCTED_##line, __attribute__((shared)), )
#define HALFCONV_SHARED(line) HALFCONV_SHARED_AT(line)
#undef __shared__
#define __shared__ HALFCONV_SHARED(__LINE__)
