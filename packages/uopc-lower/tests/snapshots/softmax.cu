typedef float f32;
typedef unsigned u32;
static __device__ __forceinline__ f32 u32_as_f32(u32 x) {
  f32 y;
  memcpy(&y, &x, sizeof y);
  return y;
}
typedef int i32;
typedef int b32;
typedef struct __align__(16) __attribute__((may_alias)) { f32 word[4]; } f32x4;
static __device__ __forceinline__ f32x4 load_f32x4(const f32 *p, int wanted) {
  f32x4 x = {{0}};
  if (wanted) x = *(const f32x4 *)p;
  return x;
}
static __device__ __forceinline__ void store_f32x4(f32 *p, f32x4 x) {
  *(f32x4 *)p = x;
}
static __device__ __forceinline__ f32 greater_f32(f32 a, f32 b) {
  return a > b ? a : b;
}
static __device__ __forceinline__ f32 max_f32(f32 a, f32 b) {
  return b > a || b != b ? b : a;
}
static __device__ __forceinline__ f32 lesser_f32(f32 a, f32 b) {
  return a < b ? a : b;
}
static __device__ __forceinline__ u32 f32_as_u32(f32 x) {
  u32 y;
  memcpy(&y, &x, sizeof y);
  return y;
}
static __device__ __forceinline__ f32 exp_f32(f32 x0) {
  f32 v0 = lesser_f32(89.0f, greater_f32(-176.05939f, x0));
  f32 v1 = fmaf(v0, 1.442695f, 12583166.0f);
  f32 v2 = v1 + -12583166.0f;
  f32 v3 = fmaf(v2, -1.4286068e-06f, fmaf(v2, -0.69314575f, v0));
  f32 v4 = fmaf(fmaf(fmaf(v3, 0.008262642f, 0.041898537f), v3, 0.16668174f), v3, 0.49999145f);
  u32 v5 = f32_as_u32(v1);
  u32 v6 = v5 >> 1u;
  f32 v7 = fmaf(fmaf(v4, v3, 0.99999946f), v3, 1.0f) * u32_as_f32(v6 << 23u);
  return v7 * u32_as_f32((v5 + v6 * 4294967295u) << 23u);
}
// r_64_128: maximum of 128, mul, add, exp, sum of 128, div -> f32[8192]
extern "C" __global__ void __launch_bounds__(256)
r_64_128_d2a51cf2a0c8(f32 *out0, const f32 *in1) {
  extern __shared__ __align__(16) char shared[];
  __align__(16) f32 local0[1];
  __align__(16) f32 local1[4];
  f32 *shared2 = (f32 *)(shared + 0);
  f32 *shared3 = (f32 *)(shared + 16);
  __align__(16) f32 local4[1];
  __align__(16) f32 local5[4];
  f32 *shared6 = (f32 *)(shared + 1040);
  local0[0] = u32_as_f32(4286578688u);
  i32 v0 = (i32)blockIdx.x * 256;
  i32 v1 = (i32)threadIdx.x;
  i32 v2 = v1 * 4;
  b32 v3 = v1 < 64;
  store_f32x4(&local1[0], load_f32x4(&in1[v0 + v2], v3));
  #pragma unroll 4
  for (i32 u0 = 0; u0 < 4; u0++) {
    local0[0] = max_f32(local0[0], local1[u0]);
  }
  f32 v4 = local0[0];
  i32 v5 = v1 >> 5;
  f32 v6 = __shfl_xor_sync(0xffffffff, v4, 1);
  f32 v7 = max_f32(v4, v6);
  f32 v8 = __shfl_xor_sync(0xffffffff, v7, 2);
  f32 v9 = max_f32(v7, v8);
  f32 v10 = __shfl_xor_sync(0xffffffff, v9, 4);
  f32 v11 = max_f32(v9, v10);
  f32 v12 = __shfl_xor_sync(0xffffffff, v11, 8);
  f32 v13 = max_f32(v11, v12);
  f32 v14 = __shfl_xor_sync(0xffffffff, v13, 16);
  b32 v15 = v3 & ((v1 & 31) < 1);
  if (v15) shared2[v5] = max_f32(v13, v14);
  __syncthreads();
  i32 v16 = v1 >> 7;
  i32 v17 = v0 + v1;
  shared3[v1] = exp_f32(in1[v17] - shared2[v16]);
  __syncthreads();
  f32x4 v18 = load_f32x4(&shared3[v2], v3);
  local4[0] = 0.0f;
  store_f32x4(&local5[0], v18);
  #pragma unroll 4
  for (i32 u0 = 0; u0 < 4; u0++) {
    local4[0] = local4[0] + local5[u0];
  }
  f32 v19 = local4[0];
  f32 v20 = __shfl_xor_sync(0xffffffff, v19, 1);
  f32 v21 = v19 + v20;
  f32 v22 = __shfl_xor_sync(0xffffffff, v21, 2);
  f32 v23 = v21 + v22;
  f32 v24 = __shfl_xor_sync(0xffffffff, v23, 4);
  f32 v25 = v23 + v24;
  f32 v26 = __shfl_xor_sync(0xffffffff, v25, 8);
  f32 v27 = v25 + v26;
  f32 v28 = __shfl_xor_sync(0xffffffff, v27, 16);
  if (v15) shared6[v5] = v27 + v28;
  __syncthreads();
  out0[v17] = shared3[v1] / shared6[v16];
}

