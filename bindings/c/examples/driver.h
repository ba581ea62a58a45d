/* The few driver calls that the example and the test make, so that they build with no CUDA toolkit.
 * A real program includes <cuda.h> or <cuda_runtime.h> instead, and links to it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static int (*cuDevicePrimaryCtxRetain)(void **context, int device);
static int (*cuCtxSetCurrent)(void *context);
static int (*cuStreamCreate)(void **stream, unsigned flags);
static int (*cuStreamSynchronize)(void *stream);
static int (*cuStreamDestroy_v2)(void *stream);
static int (*cuMemcpyHtoDAsync_v2)(void *to, const void *from, size_t bytes, void *stream);
static int (*cuMemcpyDtoHAsync_v2)(void *to, const void *from, size_t bytes, void *stream);

/* Ends the program unless a call of the driver's or of pinpool's returns zero. */
#define TRY(call)                                                                \
  do {                                                                           \
    int code = (call);                                                           \
    if (code != 0) {                                                             \
      fprintf(stderr, "%s gave %d. %s\n", #call, code, pinpool_last_error());    \
      exit(1);                                                                   \
    }                                                                            \
  } while (0)

#define LOAD(name) TRY((*(void **)&name = dlsym(driver, #name)) == NULL)

/* Makes device 0 current, once pinpool has started the driver. It returns the driver's library. */
static void *use_device_0(void) {
  void *context, *driver = dlopen("libcuda.so", RTLD_NOW);
  if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW);
  LOAD(cuDevicePrimaryCtxRetain);
  LOAD(cuCtxSetCurrent);
  LOAD(cuStreamCreate);
  LOAD(cuStreamSynchronize);
  LOAD(cuStreamDestroy_v2);
  LOAD(cuMemcpyHtoDAsync_v2);
  LOAD(cuMemcpyDtoHAsync_v2);
  TRY(cuDevicePrimaryCtxRetain(&context, 0));
  TRY(cuCtxSetCurrent(context));
  return driver;
}
