typedef float f32;
typedef float f32x8 __attribute__((vector_size(32), aligned(1), may_alias));
static inline __attribute__((always_inline)) f32x8 splat_f32x8(f32 x) {
  return (f32x8){x, x, x, x, x, x, x, x};
}
typedef long long i64;
static inline __attribute__((always_inline)) f32x8 held_f32x8(f32x8 x) {
#if defined(__AVX__) && !defined(__clang__)
  __asm__("" : "+v"(x));
#endif
  return x;
}
static inline __attribute__((always_inline)) f32x8 fma_f32x8(f32x8 a, f32x8 b, f32x8 c) {
#ifdef __clang__
  f32x8 r; for (int i = 0; i < 8; i++) r[i] = __builtin_fmaf(a[i], b[i], c[i]); return r;
#else
  return __builtin_ia32_vfmaddps256(a, b, c);
#endif
}
// r_96_128: mul, sum of 128 -> f32[12288]
void r_96_128_838394ae51ce(void *const *arguments, char *scratch, long long chunk) {
  f32 *out0 = arguments[0];
  const f32 *in1 = arguments[1];
  const f32 *in2 = arguments[2];
  f32x8 local0[12] __attribute__((aligned(32)));
  f32 *block1 = (f32 *)(scratch + 0);
  i64 t0 = chunk / 2;
  for (i64 i2 = 0; i2 < 128; i2++) {
    for (i64 i3 = 0; i3 < 2; i3++) {
      #pragma GCC unroll 2
      for (i64 u4 = 0; u4 < 2; u4++) {
        ((f32x8 *)block1)[i2 * 2 + i3 * 256 + u4] = *(f32x8 *)&in2[t0 * 32 + i2 * 128 + i3 * 16 + u4 * 8];
      }
    }
  }
  i64 t1 = chunk % 2;
  for (i64 i2 = 0; i2 < 8; i2++) {
    for (i64 i3 = 0; i3 < 2; i3++) {
      #pragma GCC unroll 6
      for (i64 u4 = 0; u4 < 6; u4++) {
        #pragma GCC unroll 2
        for (i64 u5 = 0; u5 < 2; u5++) {
          local0[u4 * 2 + u5] = splat_f32x8(0.0f);
        }
      }
      for (i64 k4 = 0; k4 < 128; k4++) {
        #pragma GCC unroll 6
        for (i64 u5 = 0; u5 < 6; u5++) {
          f32x8 v0 = splat_f32x8(in1[t1 * 6144 + i2 * 768 + k4 + u5 * 128]);
          #pragma GCC unroll 2
          for (i64 u6 = 0; u6 < 2; u6++) {
            f32x8 v1 = fma_f32x8(v0, held_f32x8(((f32x8 *)block1)[i3 * 256 + k4 * 2 + u6]), local0[u5 * 2 + u6]);
            local0[u5 * 2 + u6] = v1;
          }
        }
      }
      #pragma GCC unroll 6
      for (i64 u4 = 0; u4 < 6; u4++) {
        #pragma GCC unroll 2
        for (i64 u5 = 0; u5 < 2; u5++) {
          *(f32x8 *)&out0[t0 * 32 + t1 * 6144 + i2 * 768 + i3 * 16 + u4 * 128 + u5 * 8] = local0[u4 * 2 + u5];
        }
      }
    }
  }
}

