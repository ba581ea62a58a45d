// One layer of a made-up decode step. It changes every element of the sequence's pages, so a step
// that ran out of order shows in the bytes.
//
// decode.ptx is this file compiled with CUDA 11.8: nvcc -ptx -arch=compute_50 decode.cu

// `step` is the token, and then the index of one page for each block.
extern "C" __global__ void decode(unsigned* layer, unsigned page_len, const unsigned* step, unsigned* digest) {
  unsigned *page = layer + (size_t)step[1 + blockIdx.x] * page_len, sum = 0;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < page_len; i += blockDim.x) sum += page[i] = page[i] * 3 + step[0];
  atomicAdd(digest, sum);
}
