/* ---- IEEE arithmetic. Kernels rely on it, and a build or another library can take it away. ---- */

/* These may be called before a sanitizer is ready. */
#define UNWATCHED static __attribute__((no_sanitize("thread"), unused))

/* A library may have told this thread to flush subnormals or to round differently. Sets the mode,
 * and returns the old one. */
#if defined(__x86_64__)
enum { IEEE_MODE = 0x1f80 };
UNWATCHED unsigned long swap_float_mode(unsigned long mode) {
    unsigned old = __builtin_ia32_stmxcsr();
    if ((old ^ mode) >> 6) __builtin_ia32_ldmxcsr((unsigned)mode); /* The low bits are flags. */
    return old;
}
#elif defined(__aarch64__)
enum { IEEE_MODE = 0 };
UNWATCHED unsigned long swap_float_mode(unsigned long mode) {
    unsigned long old;
    __asm__ volatile("mrs %0, fpcr" : "=r"(old));
    if (old != mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode));
    return old;
}
#else
enum { IEEE_MODE = 0 };
UNWATCHED unsigned long swap_float_mode(unsigned long mode) { return mode; }
#endif

/* The same number, about which the compiler now knows nothing. */
UNWATCHED float unknown_float(float number) {
    volatile float hidden = number;
    return hidden;
}

UNWATCHED unsigned float_bits(float number) {
    union { float number; unsigned bits; } both = {unknown_float(number)};
    return both.bits;
}

/* How this code was built to depart from IEEE arithmetic, or null. Each expression is one that a
 * compiler rewrites as soon as it may. Build it as the kernels are, and call it in IEEE_MODE. */
UNWATCHED __attribute__((noinline)) const char *unsafe_math(void) {
    float near_one = unknown_float(0x1.001p0f), largest = unknown_float(0x1p127f);
    union { unsigned bits; float number; } nan = {0x7fc00000};
    volatile double tenth = 0.1;
    if (__FLT_EVAL_METHOD__ == 1 || __FLT_EVAL_METHOD__ == 2 || __FLT_EVAL_METHOD__ < 0)
        return "keeps extra precision";
    if (float_bits((near_one + 0x1p20f) - 0x1p20f) != 0x3f800000) return "reorders sums";
    if (float_bits(largest / 0.3f * 0.3f) != 0x7f800000) return "reorders products";
    if (float_bits(unknown_float(5) / 3) != 0x3fd55555) return "multiplies in place of dividing";
    if (float_bits(near_one * near_one - 0x1.002p0f)) return "fuses products into sums";
    if (float_bits(unknown_float(-0.0f) + 0.0f)) return "ignores the sign of zero";
    if (!__builtin_isnan(unknown_float(nan.number))) return "assumes that there is no NaN";
    if (!__builtin_isinf(largest * 4)) return "assumes that there is no infinity";
    if (float_bits(unknown_float(0x1p-126f) / 2) != 0x400000) return "flushes subnormals";
    if (tenth == (double)unknown_float(0.1f)) return "rounds constants to single precision";
    /* An unoptimized build may not rewrite these, and yet rewrite something in a kernel. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) \
    || defined(__NO_SIGNED_ZEROS__) || __FINITE_MATH_ONLY__
    return "may rewrite arithmetic";
#else
    return 0;
#endif
}
#undef UNWATCHED
