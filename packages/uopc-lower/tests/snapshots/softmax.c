typedef float f32;
typedef float f32x8 __attribute__((vector_size(32), aligned(1), may_alias));
typedef int i32;
typedef int i32x8 __attribute__((vector_size(32), aligned(1), may_alias));
static inline __attribute__((always_inline)) f32x8 splat_f32x8(f32 x) {
  return (f32x8){x, x, x, x, x, x, x, x};
}
static inline __attribute__((always_inline)) i32x8 splat_i32x8(i32 x) {
  return (i32x8){x, x, x, x, x, x, x, x};
}
typedef int b32x8 __attribute__((vector_size(32), aligned(1), may_alias));
typedef int b32;
static inline __attribute__((always_inline)) b32x8 splat_b32x8(b32 x) {
  x = -x;
  return (b32x8){x, x, x, x, x, x, x, x};
}
typedef long long i64;
static inline __attribute__((always_inline)) i32x8 select_i32x8(b32x8 mask, i32x8 a, i32x8 b) {
  return (i32x8)__builtin_ia32_blendvps256((f32x8)b, (f32x8)a, (f32x8)mask);
}
static inline __attribute__((always_inline)) i32x8 greater_i32x8(i32x8 a, i32x8 b) {
  i32x8 m = a > b;
  return (i32x8)((m & (i32x8)a) | (~m & (i32x8)b));
}
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(picks, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(picks, a, b, ...) __builtin_shuffle(a, b, (picks){__VA_ARGS__})
#endif
static inline __attribute__((always_inline)) f32x8 greater_f32x8(f32x8 a, f32x8 b) {
  return __builtin_ia32_maxps256(a, b);
}
static inline __attribute__((always_inline)) f32x8 max_f32x8(f32x8 a, f32x8 b) {
  return (f32x8)((i32x8)greater_f32x8(b, a) | (b != b));
}
static inline __attribute__((always_inline)) i64 greater_i64(i64 a, i64 b) {
  return a > b ? a : b;
}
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
void r_64_128_9184786f7cc1(void *const *arguments, char *scratch, long long chunk) {
  f32 *out0 = arguments[0];
  const f32 *in1 = arguments[1];
  f32 local0[16] __attribute__((aligned(32)));
  f32x8 local1[1] __attribute__((aligned(32)));
  f32x8 local2[4] __attribute__((aligned(32)));
  i32 local3[1];
  i32x8 local4[16] __attribute__((aligned(32)));
  i32x8 local5[4] __attribute__((aligned(32)));
  i32 local6[1];
  i32x8 local7[1] __attribute__((aligned(32)));
  i32x8 local8[4] __attribute__((aligned(32)));
  i32x8 local9[1] __attribute__((aligned(32)));
  i32x8 local10[4] __attribute__((aligned(32)));
  f32 *block11 = (f32 *)(scratch + 0);
  f32 local12[16] __attribute__((aligned(32)));
  f32x8 local13[1] __attribute__((aligned(32)));
  f32x8 local14[4] __attribute__((aligned(32)));
  i32x8 v0 = ((i32x8){0, 1, 2, 3, 4, 5, 6, 7});
  i64 t0 = chunk;
  for (i64 i1 = 0; i1 < 2; i1++) {
    local7[0] = splat_i32x8(-2147483647 - 1);
    #pragma GCC unroll 4
    for (i64 u2 = 0; u2 < 4; u2++) {
      local8[u2] = splat_i32x8(-2147483647 - 1);
    }
    for (i64 i2 = 0; i2 < 4; i2++) {
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local5[u3] = splat_i32x8(-2147483647 - 1);
      }
      for (i64 k3 = 0; k3 < 16; k3++) {
        #pragma GCC unroll 4
        for (i64 u4 = 0; u4 < 4; u4++) {
          f32x8 v1 = *(f32x8 *)&in1[t0 * 4096 + i1 * 2048 + i2 * 32 + k3 * 128 + u4 * 8];
          i32x8 v2 = select_i32x8(~(v1 != splat_f32x8(-__builtin_inff())), splat_i32x8(0), splat_i32x8(1));
          local5[u4] = greater_i32x8(v2, local5[u4]);
        }
      }
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local4[i2 * 4 + u3] = local5[u3];
      }
    }
    for (i64 k2 = 0; k2 < 4; k2++) {
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        i32x8 v3 = select_i32x8(local4[k2 * 4 + u3] != splat_i32x8(0), splat_i32x8((i32)(k2 * -32 + u3 * -8)) - v0 + splat_i32x8(128), splat_i32x8(0));
        local8[u3] = greater_i32x8(v3, local8[u3]);
      }
    }
    #pragma GCC unroll 4
    for (i64 u2 = 0; u2 < 4; u2++) {
      local7[0] = greater_i32x8(local8[u2], local7[0]);
    }
    i32x8 v4 = local7[0];
    local9[0] = splat_i32x8(-2147483647 - 1);
    #pragma GCC unroll 4
    for (i64 u2 = 0; u2 < 4; u2++) {
      local10[u2] = splat_i32x8(-2147483647 - 1);
    }
    i32x8 v5 = greater_i32x8(SHUFFLE(i32x8, v4, v4, 4, 5, 6, 7, 0, 1, 2, 3), v4);
    i32x8 v6 = greater_i32x8(SHUFFLE(i32x8, v5, v5, 2, 3, 0, 1, 6, 7, 4, 5), v5);
    i32x8 v7 = greater_i32x8(SHUFFLE(i32x8, v6, v6, 1, 0, 3, 2, 5, 4, 7, 6), v6);
    local6[0] = (v7)[0];
    for (i64 k2 = 0; k2 < 4; k2++) {
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        i32x8 v8 = select_i32x8(local4[k2 * 4 + u3] != splat_i32x8(0), splat_i32x8((i32)(k2 * 32 + u3 * 8)) + v0 + splat_i32x8(1), splat_i32x8(0));
        local10[u3] = greater_i32x8(v8, local10[u3]);
      }
    }
    #pragma GCC unroll 4
    for (i64 u2 = 0; u2 < 4; u2++) {
      local9[0] = greater_i32x8(local10[u2], local9[0]);
    }
    i32x8 v9 = local9[0];
    i32x8 v10 = greater_i32x8(SHUFFLE(i32x8, v9, v9, 4, 5, 6, 7, 0, 1, 2, 3), v9);
    i32x8 v11 = greater_i32x8(SHUFFLE(i32x8, v10, v10, 2, 3, 0, 1, 6, 7, 4, 5), v10);
    i32x8 v12 = greater_i32x8(SHUFFLE(i32x8, v11, v11, 1, 0, 3, 2, 5, 4, 7, 6), v11);
    local3[0] = (v12)[0];
    i32 v13 = local3[0];
    i32 v14 = local6[0];
    for (i64 i2 = 0; i2 < 16; i2++) {
      local1[0] = splat_f32x8(-__builtin_inff());
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local2[u3] = splat_f32x8(-__builtin_inff());
      }
      for (i64 k3 = 0; k3 < 4; k3++) {
        #pragma GCC unroll 4
        for (i64 u4 = 0; u4 < 4; u4++) {
          f32x8 v15 = *(f32x8 *)&in1[t0 * 4096 + i1 * 2048 + i2 * 128 + k3 * 32 + u4 * 8];
          local2[u4] = max_f32x8(local2[u4], v15);
        }
      }
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local1[0] = max_f32x8(local1[0], local2[u3]);
      }
      f32x8 v16 = local1[0];
      f32x8 v17 = max_f32x8(v16, SHUFFLE(i32x8, v16, v16, 4, 5, 6, 7, 0, 1, 2, 3));
      f32x8 v18 = max_f32x8(v17, SHUFFLE(i32x8, v17, v17, 2, 3, 0, 1, 6, 7, 4, 5));
      f32 v19 = (max_f32x8(v18, SHUFFLE(i32x8, v18, v18, 1, 0, 3, 2, 5, 4, 7, 6)))[0];
      local0[i2] = v19;
    }
    i64 v20 = greater_i64(0, -greater_i64(-3, -(-(i64)v14 >> 5) - 4));
    i64 v21 = greater_i64(-4, -greater_i64(v20 + 1, ((i64)v13 + 31) >> 5));
    for (i64 i2 = 0; i2 < 16; i2++) {
      f32x8 v22 = splat_f32x8(-local0[i2]);
      for (i64 i3 = 0; i3 < v21 * -4 + v20 * -4; i3++) {
        f32x8 v23 = *(f32x8 *)&in1[v20 * 32 + t0 * 4096 + i1 * 2048 + i2 * 128 + i3 * 8];
        ((f32x8 *)block11)[v20 * 4 + i2 * 16 + i3] = exp_f32x8(v23 + v22);
      }
    }
    for (i64 i2 = 0; i2 < 16; i2++) {
      local13[0] = splat_f32x8(0.0f);
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local14[u3] = splat_f32x8(0.0f);
      }
      for (i64 k3 = 0; k3 < -v21 - v20; k3++) {
        #pragma GCC unroll 4
        for (i64 u4 = 0; u4 < 4; u4++) {
          f32x8 v24 = local14[u4] + ((f32x8 *)block11)[v20 * 4 + i2 * 16 + k3 * 4 + u4];
          local14[u4] = v24;
        }
      }
      #pragma GCC unroll 4
      for (i64 u3 = 0; u3 < 4; u3++) {
        local13[0] = local13[0] + local14[u3];
      }
      f32x8 v25 = local13[0];
      f32x8 v26 = v25 + SHUFFLE(i32x8, v25, v25, 4, 5, 6, 7, 0, 1, 2, 3);
      f32x8 v27 = v26 + SHUFFLE(i32x8, v26, v26, 2, 3, 0, 1, 6, 7, 4, 5);
      local12[i2] = (v27 + SHUFFLE(i32x8, v27, v27, 1, 0, 3, 2, 5, 4, 7, 6))[0];
    }
    for (i64 i2 = 0; i2 < 16; i2++) {
      f32x8 v28 = splat_f32x8(local12[i2]);
      for (i64 i3 = 0; i3 < v21 * -4 + v20 * -4; i3++) {
        *(f32x8 *)&out0[v20 * 32 + t0 * 4096 + i1 * 2048 + i2 * 128 + i3 * 8] = ((f32x8 *)block11)[v20 * 4 + i2 * 16 + i3] / v28;
      }
    }
    for (i64 i2 = 0; i2 < 16; i2++) {
      f32x8 v29 = splat_f32x8(0.0f / local12[i2]);
      for (i64 i3 = 0; i3 < v21 * 4 + 16; i3++) {
        *(f32x8 *)&out0[v21 * -32 + t0 * 4096 + i1 * 2048 + i2 * 128 + i3 * 8] = v29;
      }
    }
    for (i64 i2 = 0; i2 < 16; i2++) {
      f32x8 v30 = splat_f32x8(0.0f / local12[i2]);
      for (i64 i3 = 0; i3 < v20 * 4; i3++) {
        *(f32x8 *)&out0[t0 * 4096 + i1 * 2048 + i2 * 128 + i3 * 8] = v30;
      }
    }
  }
}

