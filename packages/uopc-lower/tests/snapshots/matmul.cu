typedef float f32;
typedef int i32;
typedef int b32;
// r_96_128: mul, sum of 128 -> f32[12288]
extern "C" __global__ void __launch_bounds__(256)
r_96_128_a08a68f9e405(f32 *out0, const f32 *in1, const f32 *in2) {
  extern __shared__ __align__(16) char shared[];
  __align__(16) f32 local0[1];
  __align__(16) f32 local1[1];
  f32 *shared2 = (f32 *)(shared + 0);
  f32 *shared3 = (f32 *)(shared + 1280);
  __align__(16) f32 local4[1];
  __align__(16) f32 local5[1];
  __align__(16) f32 local6[1];
  local0[0] = 0.0f;
  i32 v0 = (i32)threadIdx.x;
  i32 v1 = v0 >> 4;
  i32 v2 = v0 & 15;
  i32 v3 = v1 + v2 * 20;
  i32 v4 = (i32)blockIdx.x;
  i32 v5 = (v4 >> 3) * 2048;
  i32 v6 = v1 * 128;
  i32 v7 = v5 + v6 + v2;
  local1[0] = in1[v7];
  i32 v8 = v1 * 20 + v2;
  i32 v9 = (v4 & 7) * 16;
  i32 v10 = v9 + v6 + v2;
  local4[0] = in2[v10];
  for (i32 k0 = 0; k0 < 8; k0++) {
    f32 v11 = local4[0];
    shared2[v3] = local1[0];
    shared3[v8] = v11;
    __syncthreads();
    b32 v12 = k0 < 7;
    local1[0] = (v12 ? in1[v7 + k0 * 16 + 16] : (f32)0);
    local4[0] = (v12 ? in2[v10 + k0 * 2048 + 2048] : (f32)0);
    #pragma unroll 16
    for (i32 u1 = 0; u1 < 16; u1++) {
      i32 v13 = u1 * 20;
      f32 v14 = shared3[v2 + v13];
      f32 v15 = local0[0];
      local5[0] = shared2[v1 + v13];
      f32 v16 = local5[0];
      local6[0] = v14;
      local0[0] = fmaf(v16, local6[0], v15);
    }
    __syncthreads();
  }
  out0[v5 + v9 + v6 + v2] = local0[0];
}

