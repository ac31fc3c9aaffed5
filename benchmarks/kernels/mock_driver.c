/* Stands in for libcuda. Everything succeeds, and a launch goes to `on_launch`, if that is set. */
#include <stdint.h>

void (*on_launch)(const unsigned *config, void **parameters);

int cuLaunchKernelEx(const unsigned *config, void *function, void **parameters, void **extra) {
    if (on_launch) on_launch(config, parameters);
    return 0;
}

int cuPointerGetAttribute(uint64_t *device_pointer, int attribute, uint64_t pointer) {
    *device_pointer = pointer;
    return 0;
}

#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
GIVES(cuCtxGetCurrent, uint64_t, 1)
GIVES(cuModuleLoadData, uint64_t, 1)
GIVES(cuModuleGetFunction, uint64_t, 1)
GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuDeviceGetAttribute, int, 49152)

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing) SUCCEEDS(cuDriverGetVersion)
