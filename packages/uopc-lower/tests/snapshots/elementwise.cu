typedef float f32;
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
// e_10_410: mul, add, max -> f32[4100]
extern "C" __global__ void __launch_bounds__(256)
e_10_410_614e5ce1e110(f32 *out0, const f32 *in1, const f32 *in2) {
  __align__(16) f32 local0[4];
  __align__(16) f32 local1[4];
  __align__(16) f32 local2[4];
  i32 v0 = (i32)blockIdx.x;
  i32 v1 = (i32)threadIdx.x;
  i32 v2 = v0 * 1024 + v1 * 4;
  b32 v3 = v0 * 256 + v1 < 1025;
  store_f32x4(&local1[0], load_f32x4(&in1[v2], v3));
  store_f32x4(&local2[0], load_f32x4(&in2[v2], v3));
  #pragma unroll 4
  for (i32 u0 = 0; u0 < 4; u0++) {
    local0[u0] = greater_f32(0.0f, local1[u0] * local2[u0] + 1.0f);
  }
  if (v3) store_f32x4(&out0[v2], load_f32x4(&local0[0], 1));
}

