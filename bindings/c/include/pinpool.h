/* pinpool for C99 and C++. See docs/c.md. cbindgen writes this file from bindings/c/src. */

#ifndef PINPOOL_H
#define PINPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// As a `device`: ordinary memory, with no CUDA at all.
#define PINPOOL_UNPINNED -1

// As a `timeout_ms`: wait for freed blocks whose work is ending, but never for another holder.
#define PINPOOL_NO_WAIT -1

// What every call returns. After any but `PINPOOL_STATUS_OK`, `pinpool_last_error` says more.
typedef enum PinpoolStatus {
  PINPOOL_STATUS_OK = 0,
  // There is no driver, or no such device.
  PINPOOL_STATUS_NO_GPU = 1,
  // The pool, the driver or the system has no room.
  PINPOOL_STATUS_OUT_OF_MEMORY = 2,
  // No room came free in time.
  PINPOOL_STATUS_TIMEOUT = 3,
  // A setting or an argument is wrong.
  PINPOOL_STATUS_INVALID = 4,
  // A block's pointer is null, foreign, or already freed.
  PINPOOL_STATUS_UNKNOWN_POINTER = 5,
  // The stream is capturing a graph.
  PINPOOL_STATUS_CAPTURING = 6,
  // The driver, the device or a forked child cannot do this.
  PINPOOL_STATUS_UNSUPPORTED = 7,
  // A driver call failed.
  PINPOOL_STATUS_DRIVER = 8,
  // Anything else, a fault in pinpool included.
  PINPOOL_STATUS_OTHER = 9,
} PinpoolStatus;

// The kind of memory in a host pool. docs/tuning.md compares them.
typedef enum PinpoolSource {
  PINPOOL_SOURCE_ALLOC_HOST = 0,
  PINPOOL_SOURCE_HUGE_PAGES = 1,
  PINPOOL_SOURCE_EXPANDABLE = 2,
  PINPOOL_SOURCE_MANAGED = 3,
  PINPOOL_SOURCE_SHARED = 4,
  PINPOOL_SOURCE_AUTO = 5,
} PinpoolSource;

// A pool of host memory or of device memory. Any thread may use it.
typedef struct PinpoolPool PinpoolPool;

// A pool's settings. Zero is the default of each, so start from `{0}`. A device pool reads only the
// first three.
typedef struct PinpoolSettings {
  // The most bytes that the pool may take. The default is a quarter of the host's memory, or all
  // of the device's.
  size_t limit;
  // Bytes to take at once, as one range.
  size_t reserve;
  // Gives back free chunks that have not been needed for this long. The default is never.
  uint64_t release_idle_after_ms;
  // A `PinpoolSource`.
  uint32_t source;
  // The NUMA node, if `has_numa_node` is set. The default is the one nearest the GPU.
  uint32_t numa_node;
  bool has_numa_node;
  // Finds writes to a block after it was freed.
  bool check;
  // Zeroes each block when it comes back.
  bool scrub;
  // Leave these zero.
  uint64_t spare[8];
} PinpoolSettings;

// What a pool holds and has done. Sizes are in bytes, and `reserved` is the sum of the four after
// `peak_reserved`.
typedef struct PinpoolStats {
  size_t limit;
  size_t reserved;
  size_t peak_reserved;
  size_t leased;
  // Freed host blocks whose work has not ended.
  size_t in_flight;
  size_t cached;
  size_t free;
  size_t largest_free_run;
  // How often the pool has grown, waited, and refused.
  uint64_t pin_calls;
  uint64_t waits;
  uint64_t refusals;
  uint64_t spare[8];
} PinpoolStats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a pool of pinned host memory, which any device can use. It opens the primary context of
// `device`, which may be `PINPOOL_UNPINNED`. `settings` may be null.
enum PinpoolStatus pinpool_create_host(int device,
                                       const struct PinpoolSettings *settings,
                                       struct PinpoolPool **pool);

// Makes a pool of stream-ordered memory in the primary context of `device`. `settings` may be null.
enum PinpoolStatus pinpool_create_device(int device,
                                         const struct PinpoolSettings *settings,
                                         struct PinpoolPool **pool);

// Gives up a pool, which no thread may use afterwards. Blocks that are still out stay valid. The
// memory goes back with the last of them, and whichever call does that waits for their work.
enum PinpoolStatus pinpool_destroy(struct PinpoolPool *pool);

// Takes a block from a host pool. It is not cleared, and is aligned to 64 bytes at least. At the
// limit, it waits up to `timeout_ms` for other threads to free blocks.
enum PinpoolStatus pinpool_alloc_host(const struct PinpoolPool *pool,
                                      size_t bytes,
                                      int64_t timeout_ms,
                                      void **block);

// Takes a block from a device pool, for work that is queued on `stream` from now on. That is a
// `cudaStream_t` or `CUstream` of the pool's device, and any other stream must first wait for it.
// The block is not cleared, and is aligned to 256 bytes. `timeout_ms` is as for a host block.
enum PinpoolStatus pinpool_alloc_device(const struct PinpoolPool *pool,
                                        size_t bytes,
                                        void *stream,
                                        int64_t timeout_ms,
                                        void **block);

// Keeps a block from being reused until all that is now queued on `stream`, of `device`, has ended.
// Call it after queuing the block's last use on each stream. `pointer` may lie anywhere in the block,
// and the stream may be destroyed at any time afterwards.
//
// A capturing stream is refused, and the block is then not reused while that graph lives. A wrong
// pointer or device changes nothing. After a failure of the driver, the block is never reused.
enum PinpoolStatus pinpool_note_use(const void *pointer,
                                    int device,
                                    void *stream);

// Gives a block back, without waiting for its work. Every use of it must have ended or been noted.
// Freeing it again is an error, until another allocation has been given that address.
enum PinpoolStatus pinpool_free(void *block);

// Copies ordinary memory to memory of `device`, several times faster than `cudaMemcpy` does. The copy
// follows all that is queued on `stream`, and has ended when this returns. Threads pass the bytes
// through a few blocks of a host pool, so any size fits. It never waits for room: a short copy, or one
// that finds the pool full, goes straight to the driver. A capturing stream is refused.
enum PinpoolStatus pinpool_upload(const struct PinpoolPool *pool,
                                  void *to,
                                  const void *from,
                                  size_t bytes,
                                  int device,
                                  void *stream);

// Copies memory of `device` to ordinary memory, as `pinpool_upload` does the other way.
enum PinpoolStatus pinpool_download(const struct PinpoolPool *pool,
                                    void *to,
                                    const void *from,
                                    size_t bytes,
                                    int device,
                                    void *stream);

// Gives wholly free chunks back to the driver, until at most `keep` bytes are reserved. That can
// wait for all work on the GPU.
enum PinpoolStatus pinpool_trim(const struct PinpoolPool *pool, size_t keep);

// Fills in `stats`.
enum PinpoolStatus pinpool_stats(const struct PinpoolPool *pool, struct PinpoolStats *stats);

// The text of this thread's latest error, or "" if it has had none. It is valid until the next.
const char *pinpool_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINPOOL_H */
