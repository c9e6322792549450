/* What the 32 lanes of a warp do together, as the PTX ISA describes it, and the engine's table. */

static double half_value(unsigned bits, int is_bfloat) {
  if (is_bfloat) return (Register){.r = bits << 16}.f;
  unsigned size = (bits & 0x7fff) << 13;
  double value = (Register){.r = size}.f * 0x1p112;
  if (size >= 0x7c00 << 13) value = (Register){.r = size | 0x7f800000}.f;
  return bits & 0x8000 ? -value : value;
}

/* mma.m16n8k16. The registers are D (4), A (4), B (2) and C (4). The ISA leaves the order and the
   rounding of the sum open; here it is rounded once. */
static void multiply(Fiber *lanes, int is_bfloat) {
  double a[16][16], b[8][16];
  for (int lane = 0; lane < WARP; lane++) {
    int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 12; i++) {
      double x = half_value(lanes[lane].registers[4 + i / 2].r >> 16 * (i & 1) & 0xffff, is_bfloat);
      if (i < 8) a[group + (i & 2 ? 8 : 0)][member * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = x;
      else b[group][member * 2 + (i & 1) + (i - 8 >= 2 ? 8 : 0)] = x;
    }
  }
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) {
      int row = (lane >> 2) + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + (i & 1);
      double sum = lanes[lane].registers[10 + i].f;
      for (int k = 0; k < 16; k++) sum += a[row][k] * b[column][k];
      lanes[lane].registers[i].f = sum;
    }
}

/* ldmatrix.m8n8.x4. The registers are one for each matrix, and the address of a row: lanes 8m to
   8m + 7 give those of matrix m. Each four lanes get a row, or with .trans a column. */
static void load_matrices(Fiber *lanes, int transposed) {
  unsigned short rows[WARP][8];
  for (int lane = 0; lane < WARP; lane++) {
    const char *row = shared_memory + lanes[lane].registers[4].r;
    enter(lanes + lane);
    check_access(row, 16, 16, READS);
    memcpy(rows[lane], row, 16);
  }
  for (int lane = 0; lane < WARP; lane++)
    for (int m = 0; m < 4; m++) {
      unsigned short (*matrix)[8] = rows + 8 * m;
      int line = lane / 4, at = lane % 4 * 2;
      unsigned low = transposed ? matrix[at][line] : matrix[line][at];
      unsigned high = transposed ? matrix[at + 1][line] : matrix[line][at + 1];
      lanes[lane].registers[m].r = low | high << 16;
    }
}

/* shfl.sync.bfly. The registers are the value and the distance. */
static void shuffle(Fiber *lanes) {
  unsigned long long values[WARP];
  for (int lane = 0; lane < WARP; lane++) values[lane] = lanes[lane].registers[0].l;
  for (int lane = 0; lane < WARP; lane++)
    lanes[lane].registers[0].l = values[lane ^ lanes[lane].registers[1].r % WARP];
}

static void warp_operation(int operation, Fiber *lanes) {
  if (operation == SHUFFLE_XOR) shuffle(lanes);
  else if (operation <= MMA_BF16) multiply(lanes, operation == MMA_BF16);
  else load_matrices(lanes, operation == LDMATRIX_TRANS);
}

static const Engine engine = {launch, check_access, barrier, warp, fault, &place};

/* A kernel for the CPU, which gives the engine's address. */
void uopc_cuda_engine(void *const *arguments, char *scratch, long long chunk) {
  *(const Engine **)arguments[0] = &engine;
}
