// The kernels that pack and unpack. base/codec.rs describes the form, and makes the same bytes on the host.
// Each block takes one tile, and each thread 32 of its plain bytes.
//
// packed.ptx is this file compiled, as copy_ranges.cu describes.

typedef unsigned long long Word;
typedef unsigned char Byte;

// As in codec.rs and packed.rs.
constexpr unsigned TILE = 16 << 10, THREADS = 512, HEADER = 16, COMMON = 9, SHAPES = 5;

struct __align__(16) Entry {
  Word start;
  unsigned first_covered;
  // Whether the packed tile has been read. In the last entry, how many blocks have started.
  unsigned progress;
};

template <unsigned WIDTH_, unsigned EXPONENT_>
struct Shape {
  static constexpr unsigned WIDTH = WIDTH_, EXPONENT = EXPONENT_;
  static constexpr unsigned REST = WIDTH - EXPONENT, MANTISSA = REST - 1;
  // The numbers of one thread, and the bit at which the codes start.
  static constexpr unsigned EACH = 256 / WIDTH, CODES = 8 * HEADER + THREADS * EACH * REST;
};
#define FOR_EACH_SHAPE(DO) DO(0, 16, 8) DO(1, 16, 5) DO(2, 8, 4) DO(3, 8, 5) DO(4, 32, 8)

__device__ constexpr unsigned mask(unsigned bits) { return bits == 32 ? ~0u : (1u << bits) - 1; }

// A view of a buffer can start at any byte.
__device__ uint4 load(const Byte* from) {
  if ((Word)from % 16 == 0) return *(const uint4*)from;
  Word low = 0, high = 0;
#pragma unroll 1
  for (int i = 7; i >= 0; i--) low = low << 8 | from[i], high = high << 8 | from[i + 8];
  return make_uint4(low, low >> 32, high, high >> 32);
}

__device__ void store(Byte* to, uint4 value) {
  if ((Word)to % 16 == 0) {
    *(uint4*)to = value;
    return;
  }
  Word low = (Word)value.y << 32 | value.x, high = (Word)value.w << 32 | value.z;
#pragma unroll 1
  for (int i = 0; i < 8; i++, low >>= 8, high >>= 8) to[i] = low, to[i + 8] = high;
}

// The sum of `count` over the threads before this one, and over all. No call has the `round` of the last.
__device__ uint2 scan(unsigned count, int round) {
  __shared__ unsigned sums[3][THREADS / 32];
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  unsigned upto = count;
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const unsigned more = __shfl_up_sync(~0u, upto, distance);
    if (lane >= distance) upto += more;
  }
  if (lane == 31) sums[round][warp] = upto;
  __syncthreads();
  // The low half adds up the warps before this one, and the high half all of them.
  unsigned both = sums[round][lane % 16] * (lane % 16 < warp ? 0x10001 : 0x10000);
  for (int distance = 8; distance > 0; distance /= 2) both += __shfl_xor_sync(~0u, both, distance);
  return make_uint2((both & 0xFFFF) + upto - count, both >> 16);
}

// The 32 bits that start at a bit.
__device__ unsigned window(const unsigned* words, unsigned bit) {
  return __funnelshift_r(words[bit / 32], words[bit / 32 + 1], bit);
}

// Up to `MOST` codes of two bits, to be taken in order.
template <unsigned MOST>
struct Codes {
  unsigned low, high;

  __device__ Codes(const unsigned* words, unsigned bit, unsigned count) {
    const Word kept = count == 32 ? ~0ull : (1ull << 2 * count) - 1;
    low = window(words, bit) & kept;
    high = MOST > 16 ? window(words, bit + 32) & kept >> 32 : 0;
  }
  __device__ unsigned threes() const {
    return __popc(low & low >> 1 & 0x55555555) + __popc(high & high >> 1 & 0x55555555);
  }
  __device__ unsigned take() {
    const unsigned code = low & 3;
    low = MOST > 16 ? __funnelshift_r(low, high, 2) : low >> 2;
    high >>= 2;
    return code;
  }
};

template <class S>
__device__ void decode(const unsigned* packed, unsigned* plain) {
  unsigned round = S::CODES;
  Codes<S::EACH> first(packed, round + 2 * S::EACH * threadIdx.x, S::EACH);
  round += 2 * S::EACH * THREADS;
  uint2 place = scan(first.threes(), 0);
  Codes<S::EACH> second(packed, round + 2 * place.x, first.threes());
  round += 2 * place.y;
  place = scan(second.threes(), 1);
  Codes<S::EACH> third(packed, round + 2 * place.x, second.threes());
  round += 2 * place.y;
  unsigned whole = (round + 7) / 8 + scan(third.threes(), 2).x;

  constexpr unsigned BITS = S::EACH * S::REST;
  unsigned rests[BITS / 32 + 2] = {};
#pragma unroll
  for (unsigned i = 0; 32 * i < BITS; i++)
    rests[i] = BITS % 32 ? window(packed, 8 * HEADER + BITS * threadIdx.x + 32 * i)
                         : packed[HEADER / 4 + BITS / 32 * threadIdx.x + i];
#pragma unroll
  for (unsigned i = 0; i < S::EACH; i++) {
    unsigned rank = first.take();
    if (rank == 3) rank += second.take();
    if (rank == 6) rank += third.take();
    const unsigned exponent = ((const Byte*)packed)[rank == COMMON ? whole++ : rank], bit = i * S::REST;
    const unsigned rest = __funnelshift_r(rests[bit / 32], rests[bit / 32 + 1], bit);
    const unsigned sign = rest << S::EXPONENT & 1u << (S::WIDTH - 1);
    plain[i * S::WIDTH / 32] |= (sign | exponent << S::MANTISSA | rest & mask(S::MANTISSA)) << i * S::WIDTH % 32;
  }
}

// A plain tile covers up to three packed ones besides its own, so it waits until those have been read. Blocks
// take their tiles in the order in which they start, so none waits for a block that cannot run.
extern "C" __global__ void __launch_bounds__(THREADS) unpack(Byte* room, Entry* table) {
  __shared__ uint4 packed[TILE / 16];
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(&table[gridDim.x].progress, 1);
  __syncthreads();
  const unsigned tile = ticket, covered = table[tile].first_covered + threadIdx.x;
  const Word start = table[tile].start, end = (tile + 1ull) * TILE;
  const unsigned len = table[tile + 1].start - start;
  const bool must_wait = threadIdx.x < 3 && covered < tile && table[covered].start < end;
  for (unsigned i = threadIdx.x; i < len / 16; i += THREADS) packed[i] = load(room + start + 16 * i);
  __syncthreads();
  if (threadIdx.x == THREADS - 1) {
    __threadfence();
    atomicExch(&table[tile].progress, 1);
  }
  if (must_wait) {
    while (!*(volatile unsigned*)&table[covered].progress) {}
    __threadfence();
  }

  // Each way has a barrier, which holds all threads until that wait is over.
  unsigned plain[8] = {};
  if (len == TILE) {
    for (int i = 0; i < 8; i++) plain[i] = ((const unsigned*)packed)[8 * threadIdx.x + i];
    __syncthreads();
  } else {
    const unsigned shape = ((const Byte*)packed)[COMMON];
#define DECODE(NUMBER, WIDTH, EXPONENT) \
  if (shape == NUMBER) decode<Shape<WIDTH, EXPONENT>>((const unsigned*)packed, plain);
    FOR_EACH_SHAPE(DECODE)
  }
  Byte* const to = room + end - TILE + 32 * threadIdx.x;
  store(to, make_uint4(plain[0], plain[1], plain[2], plain[3]));
  store(to + 16, make_uint4(plain[4], plain[5], plain[6], plain[7]));
}

// How a tile would be packed in one shape.
struct Choice {
  unsigned counts[256], ranks[256];
  // How many numbers are left after each round.
  unsigned left[3];
};

// Packing is done once, so it takes the shape as values, which keeps its code short.
struct Numbers {
  const unsigned* words;
  unsigned width, exponent_bits;

  __device__ unsigned each() const { return 256 / width; }
  __device__ unsigned rest_bits() const { return width - exponent_bits; }
  __device__ unsigned codes() const { return 8 * HEADER + THREADS * each() * rest_bits(); }
  __device__ unsigned number(unsigned i) const { return words[i * width / 32] >> i * width % 32 & mask(width); }
  __device__ unsigned exponent(unsigned i) const { return number(i) >> (rest_bits() - 1) & mask(exponent_bits); }
  __device__ unsigned rest(unsigned i) const {
    return number(i) >> (width - 1) << (rest_bits() - 1) | number(i) & mask(rest_bits() - 1);
  }
};

// Fills in the choice, and returns the packed length.
__device__ unsigned choose(Numbers numbers, Choice& choice) {
  const unsigned me = threadIdx.x, exponents = 1 << numbers.exponent_bits;
  __syncthreads();
  if (me < 256) choice.counts[me] = 0;
  if (me < 3) choice.left[me] = 0;
  __syncthreads();
  for (unsigned i = 0; i < numbers.each(); i++) atomicAdd(&choice.counts[numbers.exponent(i)], 1);
  __syncthreads();
  if (me < exponents) {
    const unsigned count = choice.counts[me];
    unsigned rank = 0;
    for (unsigned other = 0; other < exponents; other++) rank += choice.counts[other] + (other < me) > count;
    choice.ranks[me] = rank;
    for (unsigned round = 0; round < 3; round++)
      if (count && rank >= 3 * round + 3) atomicAdd(&choice.left[round], count);
  }
  __syncthreads();
  const unsigned end = numbers.codes() + 2 * (THREADS * numbers.each() + choice.left[0] + choice.left[1]);
  return ((end + 7) / 8 + choice.left[2] + 15) / 16 * 16;
}

__device__ void put(unsigned* words, unsigned& bit, unsigned value, unsigned bits) {
  const Word shifted = (Word)value << bit % 32;
  atomicOr(&words[bit / 32], shifted);
  if (shifted >> 32) atomicOr(&words[bit / 32 + 1], shifted >> 32);
  bit += bits;
}

__device__ void encode(Numbers numbers, const Choice& choice, unsigned* packed) {
  const unsigned me = threadIdx.x, each = numbers.each();
  if (me < 1 << numbers.exponent_bits && choice.ranks[me] < COMMON) ((Byte*)packed)[choice.ranks[me]] = me;
  unsigned mine[3] = {};
  for (unsigned i = 0; i < each; i++)
    for (unsigned round = 0; round < 3; round++) mine[round] += choice.ranks[numbers.exponent(i)] >= 3 * round + 3;
  const unsigned seconds = numbers.codes() + 2 * THREADS * each, thirds = seconds + 2 * choice.left[0];
  unsigned rests = 8 * HEADER + me * each * numbers.rest_bits(), first = numbers.codes() + 2 * me * each;
  unsigned second = seconds + 2 * scan(mine[0], 0).x;
  unsigned third = thirds + 2 * scan(mine[1], 1).x;
  unsigned whole = 8 * ((thirds + 2 * choice.left[1] + 7) / 8 + scan(mine[2], 2).x);
  for (unsigned i = 0; i < each; i++) {
    const unsigned exponent = numbers.exponent(i), rank = choice.ranks[exponent];
    put(packed, rests, numbers.rest(i), numbers.rest_bits());
    put(packed, first, min(rank, 3u), 2);
    if (rank >= 3) put(packed, second, min(rank - 3, 3u), 2);
    if (rank >= 6) put(packed, third, min(rank - 6, 3u), 2);
    if (rank >= COMMON) put(packed, whole, exponent, 8);
  }
}

// With no `table`, it writes each tile's packed length to `out`. Otherwise it writes the packed tiles there.
extern "C" __global__ void __launch_bounds__(THREADS) pack(const Byte* from, Byte* out, const Entry* table) {
  // A ninth word for each thread puts the threads of a warp in different banks.
  __shared__ unsigned plain[THREADS][9];
  __shared__ uint4 packed[TILE / 16];
  __shared__ Choice choice;
  unsigned* const words = plain[threadIdx.x];
  for (unsigned half = 0; half < 2; half++) {
    const uint4 value = load(from + (Word)blockIdx.x * TILE + 32 * threadIdx.x + 16 * half);
    unsigned* const to = words + 4 * half;
    to[0] = value.x, to[1] = value.y, to[2] = value.z, to[3] = value.w;
    packed[2 * threadIdx.x + half] = value;
  }

  Numbers best = {words, 0, 0};
  unsigned least = TILE, shape = 0;
#pragma unroll 1
  for (unsigned number = 0; number < SHAPES; number++) {
    Numbers numbers;
#define PICK(NUMBER, WIDTH, EXPONENT) \
  if (number == NUMBER) numbers = {words, WIDTH, EXPONENT};
    FOR_EACH_SHAPE(PICK)
    const unsigned len = choose(numbers, choice);
    if (len < least) least = len, shape = number, best = numbers;
  }
  if (!table) {
    if (threadIdx.x == 0) ((unsigned*)out)[blockIdx.x] = least;
    return;
  }

  if (least < TILE) {
    packed[2 * threadIdx.x] = packed[2 * threadIdx.x + 1] = make_uint4(0, 0, 0, 0);
    choose(best, choice);
    if (threadIdx.x == 0) ((Byte*)packed)[COMMON] = shape;
    encode(best, choice, (unsigned*)packed);
    __syncthreads();
  }
  const Word start = table[blockIdx.x].start;
  const unsigned len = table[blockIdx.x + 1].start - start;
  for (unsigned i = threadIdx.x; i < len / 16; i += THREADS) ((uint4*)(out + start - table[0].start))[i] = packed[i];
}
