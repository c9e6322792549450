typedef float f32;
typedef float f32x8 __attribute__((vector_size(32), aligned(1), may_alias));
static inline __attribute__((always_inline)) f32x8 splat_f32x8(f32 x) {
  return (f32x8){x, x, x, x, x, x, x, x};
}
typedef long long i64;
static inline __attribute__((always_inline)) f32x8 greater_f32x8(f32x8 a, f32x8 b) {
  return __builtin_ia32_maxps256(a, b);
}
typedef int i32x8 __attribute__((vector_size(32), aligned(1), may_alias));
static inline __attribute__((always_inline)) f32x8 max_f32x8(f32x8 a, f32x8 b) {
  return (f32x8)((i32x8)greater_f32x8(b, a) | (b != b));
}
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(picks, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(picks, a, b, ...) __builtin_shuffle(a, b, (picks){__VA_ARGS__})
#endif
static inline __attribute__((always_inline)) f32x8 lesser_f32x8(f32x8 a, f32x8 b) {
  return __builtin_ia32_minps256(a, b);
}
static inline __attribute__((always_inline)) f32x8 fma_f32x8(f32x8 a, f32x8 b, f32x8 c) {
#ifdef __clang__
  f32x8 r; for (int i = 0; i < 8; i++) r[i] = __builtin_fmaf(a[i], b[i], c[i]); return r;
#else
  return __builtin_ia32_vfmaddps256(a, b, c);
#endif
}
typedef unsigned u32x8 __attribute__((vector_size(32), aligned(1), may_alias));
typedef unsigned u32;
static inline __attribute__((always_inline)) u32x8 splat_u32x8(u32 x) {
  return (u32x8){x, x, x, x, x, x, x, x};
}
static inline __attribute__((always_inline)) f32x8 exp_f32x8(f32x8 x0) {
  f32x8 v0 = lesser_f32x8(splat_f32x8(89.0f), greater_f32x8(splat_f32x8(-176.05939f), x0));
  f32x8 v1 = fma_f32x8(v0, splat_f32x8(1.442695f), splat_f32x8(12583166.0f));
  f32x8 v2 = v1 + splat_f32x8(-12583166.0f);
  f32x8 v3 = fma_f32x8(v2, splat_f32x8(-1.4286068e-06f), fma_f32x8(v2, splat_f32x8(-0.69314575f), v0));
  f32x8 v4 = fma_f32x8(v3, splat_f32x8(0.008262642f), splat_f32x8(0.041898537f));
  f32x8 v5 = fma_f32x8(fma_f32x8(v4, v3, splat_f32x8(0.16668174f)), v3, splat_f32x8(0.49999145f));
  f32x8 v6 = fma_f32x8(fma_f32x8(v5, v3, splat_f32x8(0.99999946f)), v3, splat_f32x8(1.0f));
  u32x8 v7 = (u32x8)v1;
  u32x8 v8 = v7 >> splat_u32x8(1u);
  f32x8 v9 = (f32x8)((v7 + v8 * splat_u32x8(4294967295u)) << splat_u32x8(23u));
  return v6 * (f32x8)(v8 << splat_u32x8(23u)) * v9;
}
// r_64_128: maximum of 128, mul, add, exp, sum of 128, div -> f32[8192]
void r_64_128_3d922683ea3f(void *const *arguments, char *scratch, long long chunk) {
  f32 *out0 = arguments[0];
  const f32 *in1 = arguments[1];
  f32 local0[16] __attribute__((aligned(32)));
  f32x8 local1[1] __attribute__((aligned(32)));
  f32x8 local2[4] __attribute__((aligned(32)));
  f32 *block3 = (f32 *)(scratch + 0);
  f32 local4[16] __attribute__((aligned(32)));
  f32x8 local5[1] __attribute__((aligned(32)));
  f32x8 local6[4] __attribute__((aligned(32)));
  i64 t0 = chunk;
  for (i64 i1 = 0; i1 < 2; i1++) {
    for (i64 i2 = 0; i2 < 16; i2++) {
      local1[0] = splat_f32x8(-__builtin_inff());
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local2[u3] = splat_f32x8(-__builtin_inff());
      }
      for (i64 k3 = 0; k3 < 4; k3++) {
        #pragma GCC unroll 4
        for (i64 u4 = 0; u4 < 4; u4++) {
          f32x8 v0 = *(f32x8 *)&in1[t0 * 4096 + i1 * 2048 + i2 * 128 + k3 * 32 + u4 * 8];
          local2[u4] = max_f32x8(local2[u4], v0);
        }
      }
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local1[0] = max_f32x8(local1[0], local2[u3]);
      }
      f32x8 v1 = local1[0];
      f32x8 v2 = max_f32x8(v1, SHUFFLE(i32x8, v1, v1, 4, 5, 6, 7, 0, 1, 2, 3));
      f32x8 v3 = max_f32x8(v2, SHUFFLE(i32x8, v2, v2, 2, 3, 0, 1, 6, 7, 4, 5));
      f32 v4 = (max_f32x8(v3, SHUFFLE(i32x8, v3, v3, 1, 0, 3, 2, 5, 4, 7, 6)))[0];
      local0[i2] = v4;
    }
    for (i64 i2 = 0; i2 < 16; i2++) {
      f32x8 v5 = splat_f32x8(-local0[i2]);
      for (i64 i3 = 0; i3 < 16; i3++) {
        f32x8 v6 = exp_f32x8(*(f32x8 *)&in1[t0 * 4096 + i1 * 2048 + i2 * 128 + i3 * 8] + v5);
        ((f32x8 *)block3)[i2 * 16 + i3] = v6;
      }
    }
    for (i64 i2 = 0; i2 < 16; i2++) {
      local5[0] = splat_f32x8(0.0f);
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local6[u3] = splat_f32x8(0.0f);
      }
      for (i64 k3 = 0; k3 < 4; k3++) {
        #pragma GCC unroll 4
        for (i64 u4 = 0; u4 < 4; u4++) {
          local6[u4] = local6[u4] + ((f32x8 *)block3)[i2 * 16 + k3 * 4 + u4];
        }
      }
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local5[0] = local5[0] + local6[u3];
      }
      f32x8 v7 = local5[0];
      f32x8 v8 = v7 + SHUFFLE(i32x8, v7, v7, 4, 5, 6, 7, 0, 1, 2, 3);
      f32x8 v9 = v8 + SHUFFLE(i32x8, v8, v8, 2, 3, 0, 1, 6, 7, 4, 5);
      local4[i2] = (v9 + SHUFFLE(i32x8, v9, v9, 1, 0, 3, 2, 5, 4, 7, 6))[0];
    }
    for (i64 i2 = 0; i2 < 16; i2++) {
      f32x8 v10 = splat_f32x8(local4[i2]);
      for (i64 i3 = 0; i3 < 16; i3++) {
        *(f32x8 *)&out0[t0 * 4096 + i1 * 2048 + i2 * 128 + i3 * 8] = ((f32x8 *)block3)[i2 * 16 + i3] / v10;
      }
    }
  }
}

