// The kernel that moves many ranges at once, reading or writing pinned host memory in place.
//
// copy_ranges.ptx is this file compiled, and is what the library ships. The driver compiles PTX for
// whichever GPU it has. After a change here, write that file again with CUDA 11.8, whose PTX every
// driver since 12.0 accepts: nvcc -ptx -arch=compute_50 copy_ranges.cu

typedef unsigned long long Address;

// As `Move` in kernel.rs. No two may write the same byte.
struct __align__(16) Move {
  Address to, from;
  unsigned bytes, unused[3];
};

const unsigned LANES = 32, ALL_LANES = ~0u;
// A load over the link takes microseconds, so each lane starts this many before its first store.
const unsigned LOADS = 4;

template <typename Word>
__device__ void copy(Address to, Address from, unsigned bytes, bool to_host) {
  unsigned words = bytes / sizeof(Word);
#pragma unroll 1
  for (unsigned first = threadIdx.x % LANES; first < words; first += LOADS * LANES) {
    Word held[LOADS];
    for (unsigned i = 0; i < LOADS; i++)
      if (first + i * LANES < words) held[i] = ((const Word*)from)[first + i * LANES];
    // Stores to the host can be issued far faster than the link takes them, and the backlog holds up
    // every other kernel's memory traffic. So a warp waits for its last stores before it makes more.
    if (to_host) __threadfence_system();
    for (unsigned i = 0; i < LOADS; i++)
      if (first + i * LANES < words) ((Word*)to)[first + i * LANES] = held[i];
  }
}

// The warps take the moves in turn. The table is in host memory too, so a warp reads its next 32
// moves at once, one in each lane.
extern "C" __global__ void __launch_bounds__(1024) copy_ranges(const Move* table, unsigned count, unsigned to_host) {
  unsigned warps = gridDim.x * blockDim.x / LANES, lane = threadIdx.x % LANES;
  for (unsigned first = threadIdx.x / LANES * gridDim.x + blockIdx.x; first < count; first += LANES * warps) {
    Move mine = {};
    if (first + lane * warps < count) mine = table[first + lane * warps];
#pragma unroll 1
    for (unsigned turn = 0; turn < LANES && first + turn * warps < count; turn++) {
      Address to = __shfl_sync(ALL_LANES, mine.to, turn), from = __shfl_sync(ALL_LANES, mine.from, turn);
      unsigned bytes = __shfl_sync(ALL_LANES, mine.bytes, turn), low_bits = to | from | bytes;
      if (low_bits % 16 == 0) copy<uint4>(to, from, bytes, to_host);
      else if (low_bits % 4 == 0) copy<unsigned>(to, from, bytes, to_host);
      else copy<unsigned char>(to, from, bytes, to_host);
    }
  }
}
