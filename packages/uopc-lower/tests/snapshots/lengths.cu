typedef float f32;
typedef long long i64;
typedef int i32;
static __device__ __forceinline__ i32 greater_i32(i32 a, i32 b) {
  return a > b ? a : b;
}
typedef int b32;
// e_n_n: mul, add -> f32[n0 * n1]
extern "C" __global__ void __launch_bounds__(256)
e_n_n_a33120591d4e(f32 *out0, const f32 *in1, const f32 *in2, const i64 *length_n0, const i64 *length_n1) {
  i64 n0 = *length_n0;
  i64 n1 = *length_n1;
  i32 v0 = (i32)blockIdx.x * 256 + (i32)threadIdx.x;
  i32 v1 = greater_i32(1, (i32)n0);
  i32 v2 = v0 % v1;
  i32 v3 = v2 + greater_i32(-511, -(v0 / v1)) * (i32)(-n0);
  b32 v4 = v0 + (i32)(-n0 * n1) < 0;
  if (v4) out0[v3] = (v4 ? in1[v3] : (f32)0) * (v4 ? in2[v2] : (f32)0) + 1.0f;
}

