/* Sends batches to the GPU and back, and frees each block while its copy may still be running. */
#include <pinpool.h>
#include <string.h>

#include "driver.h"

enum { BATCHES = 100, BYTES = 1 << 20 };

int main(void) {
  PinpoolSettings settings = {0};
  PinpoolPool *host, *device;
  PinpoolStats stats;
  void *stream, *results;

  settings.limit = settings.reserve = 8 * BYTES;
  TRY(pinpool_create_host(0, &settings, &host));
  TRY(pinpool_create_device(0, NULL, &device));
  use_device_0();
  TRY(cuStreamCreate(&stream, 1));
  TRY(pinpool_alloc_host(host, BATCHES, PINPOOL_NO_WAIT, &results));

  for (int index = 0; index < BATCHES; index++) {
    void *batch, *on_gpu;
    TRY(pinpool_alloc_host(host, BYTES, PINPOOL_NO_WAIT, &batch));
    TRY(pinpool_alloc_device(device, BYTES, stream, PINPOOL_NO_WAIT, &on_gpu));
    memset(batch, index, BYTES);
    TRY(cuMemcpyHtoDAsync_v2(on_gpu, batch, BYTES, stream));
    TRY(cuMemcpyDtoHAsync_v2((char *)results + index, (char *)on_gpu + BYTES - 1, 1, stream));

    /* Neither block is reused until what is on the stream now has ended. */
    TRY(pinpool_note_use(batch, 0, stream));
    TRY(pinpool_note_use(on_gpu, 0, stream));
    TRY(pinpool_free(batch));
    TRY(pinpool_free(on_gpu));
  }

  TRY(cuStreamSynchronize(stream));
  for (int index = 0; index < BATCHES; index++) TRY(((char *)results)[index] != index);
  TRY(pinpool_stats(host, &stats));
  printf("%d batches came back right, through %zu MiB of pinned memory\n", BATCHES, stats.peak_reserved >> 20);

  TRY(pinpool_free(results));
  TRY(cuStreamDestroy_v2(stream));
  TRY(pinpool_destroy(host));
  TRY(pinpool_destroy(device));
  return 0;
}
