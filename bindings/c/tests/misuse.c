/* Each mistake gives its code and a text. This is built as C99 and as C++. */
#include <pinpool.h>
#include <string.h>

#include "../examples/driver.h"

#define REFUSED(call, status, words) TRY((call) != PINPOOL_STATUS_##status || !strstr(pinpool_last_error(), words))

static char sent[(9 << 20) + 5], back[sizeof sent];

int main(void) {
  PinpoolSettings settings;
  PinpoolPool *host, *device, *roomy, *none;
  PinpoolStats stats;
  void *block, *other, *stream;

  TRY(strcmp(pinpool_last_error(), ""));
  memset(&settings, 0, sizeof settings);
  settings.limit = 1 << 20;
  settings.reserve = 2 << 20;
  REFUSED(pinpool_create_host(PINPOOL_UNPINNED, &settings, &none), INVALID, "reserve");
  settings.reserve = 0;
  settings.source = 99;
  REFUSED(pinpool_create_host(0, &settings, &none), INVALID, "99");
  settings.source = PINPOOL_SOURCE_SHARED;
  REFUSED(pinpool_create_host(99, &settings, &none), NO_GPU, "99");
  none = (PinpoolPool *)&settings;
  REFUSED(pinpool_create_device(-1, NULL, &none), INVALID, "-1");
  TRY(none != NULL);
  REFUSED(pinpool_create_host(0, NULL, NULL), INVALID, "null");

  TRY(pinpool_create_host(0, &settings, &host));
  TRY(pinpool_create_device(0, &settings, &device));
  use_device_0();
  TRY(cuStreamCreate(&stream, 1));
  REFUSED(pinpool_alloc_host(NULL, 1, 0, &block), INVALID, "null");
  REFUSED(pinpool_alloc_host(device, 1, 0, &block), INVALID, "device pool");
  REFUSED(pinpool_alloc_device(host, 1, stream, 0, &block), INVALID, "host pool");
  REFUSED(pinpool_alloc_host(host, SIZE_MAX, 0, &block), OUT_OF_MEMORY, "1048576");
  REFUSED(pinpool_alloc_device(device, SIZE_MAX, stream, 0, &block), OUT_OF_MEMORY, "1048576");
  REFUSED(pinpool_stats(host, NULL), INVALID, "null");
  REFUSED(pinpool_destroy(NULL), INVALID, "null");

  /* A copy that is longer than the pool's limit arrives whole, and one with a wrong side is refused. */
  TRY(pinpool_create_device(0, NULL, &roomy) || pinpool_alloc_device(roomy, sizeof sent, stream, 0, &block));
  for (size_t at = 0; at < sizeof sent; at++) sent[at] = (char)(at % 251);
  TRY(pinpool_upload(host, block, sent, sizeof sent, 0, stream));
  TRY(pinpool_download(host, back, block, sizeof back, 0, NULL) || memcmp(sent, back, sizeof sent));
  TRY(pinpool_upload(host, NULL, NULL, 0, 0, stream));
  REFUSED(pinpool_upload(device, block, sent, 1, 0, stream), INVALID, "device pool");
  REFUSED(pinpool_upload(host, sent, block, 1, 0, stream), INVALID, "the host has no");
  REFUSED(pinpool_upload(host, block, NULL, 1, 0, stream), INVALID, "the host has no");
  REFUSED(pinpool_download(host, back, sent, 1, 0, stream), INVALID, "not a GPU's");
  REFUSED(pinpool_download(host, back, block, 1, 99, stream), NO_GPU, "99");
  TRY(pinpool_free(block) || pinpool_destroy(roomy) || pinpool_trim(host, 0));

  TRY(pinpool_alloc_host(host, 1 << 20, PINPOOL_NO_WAIT, &block));
  REFUSED(pinpool_alloc_host(host, 1, PINPOOL_NO_WAIT, &other), OUT_OF_MEMORY, "full");
  other = block;
  REFUSED(pinpool_alloc_host(host, 1, 5, &other), TIMEOUT, "5ms");
  TRY(other != NULL);
  REFUSED(pinpool_free(NULL), UNKNOWN_POINTER, "0x0");
  REFUSED(pinpool_free(&stats), UNKNOWN_POINTER, "0x");
  REFUSED(pinpool_free((char *)block + 1), UNKNOWN_POINTER, "0x");
  REFUSED(pinpool_note_use((char *)block + (1 << 20), 0, stream), UNKNOWN_POINTER, "0x");
  TRY(pinpool_note_use((char *)block + (1 << 20) - 1, 0, stream));
  REFUSED(pinpool_note_use(block, 99, stream), NO_GPU, "99");
  TRY(cuStreamDestroy_v2(stream));
  TRY(pinpool_free(block));
  REFUSED(pinpool_free(block), UNKNOWN_POINTER, "already");

  TRY(pinpool_alloc_host(host, 0, PINPOOL_NO_WAIT, &block));
  TRY(pinpool_free(block));
  TRY(pinpool_trim(host, 0));
  TRY(pinpool_stats(host, &stats));
  TRY(stats.reserved != 0 || stats.peak_reserved != 1 << 20 || stats.limit != 1 << 20);

  /* A block outlives its pool. */
  TRY(pinpool_alloc_device(device, 1, NULL, PINPOOL_NO_WAIT, &block));
  TRY(pinpool_destroy(device));
  TRY(pinpool_destroy(host));
  TRY(pinpool_free(block));
  puts("every mistake was refused");
  return 0;
}
