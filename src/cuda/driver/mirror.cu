// The kernel that finds what has been written to a copy on the device, and writes only that to the original.
//
// mirror.ptx is this file compiled, as copy_ranges.cu describes.

typedef unsigned long long Word;

// As `TILE` and `THREADS` in mirror.rs.
constexpr Word TILE = 64 << 10, THREADS = 256;

// MurmurHash3's finaliser. It is a bijection, so a change to one word always changes a tile's sum.
__device__ Word mix(Word x) {
  x = (x ^ x >> 33) * 0xFF51AFD7ED558CCDull;
  x = (x ^ x >> 33) * 0xC4CEB9FE1A85EC53ull;
  return x ^ x >> 33;
}

// Each block takes one tile. With no `original` it stores the tile's digest. Otherwise it copies the
// tile there if that digest has changed.
extern "C" __global__ void __launch_bounds__(THREADS)
    mirror(const ulonglong2* copy, ulonglong2* original, Word* digests, Word bytes) {
  __shared__ Word sums[THREADS / 32];
  const Word first = blockIdx.x * (TILE / 16) + threadIdx.x, end = min((blockIdx.x + 1) * TILE, bytes) / 16;
  Word sum = 0;
#pragma unroll 4
  for (Word i = first; i < end; i += THREADS) {
    const ulonglong2 pair = copy[i];
    const Word place = i * 0x9E3779B97F4A7C15ull;
    sum += mix(pair.x + place) + mix(pair.y + (place ^ 0xD6E8FEB86659FD93ull));
  }
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < THREADS / 32; warp++) sum += sums[warp];

  if (!original) {
    if (threadIdx.x == 0) digests[blockIdx.x] = sum;
  } else if (digests[blockIdx.x] != sum) {
    for (Word i = first; i < end; i += THREADS) original[i] = copy[i];
  }
}
