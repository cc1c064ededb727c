#include "gpu.h"

#include <cuda.h>

static int start(void)
{
    int count = 0;
    if (GPU_FUNCTION(cuInit)(0) == CUDA_SUCCESS) {
        GPU_CALL(cuDeviceGetCount, &count);
    }
    return count;
}

static void use(int ordinal)
{
    CUdevice device;
    CUcontext context;
    GPU_CALL(cuDeviceGet, &device, ordinal);
    GPU_CALL(cuDevicePrimaryCtxRetain, &context, device);
    GPU_CALL(cuCtxSetCurrent, context);
}

static uintptr_t thread_state(void)
{
    CUcontext context;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    GPU_CALL(cuCtxGetCurrent, &context);
    GPU_CALL(cuThreadExchangeStreamCaptureMode, &mode);
    return (uintptr_t)context + mode;
}

static void *allocate(enum memory kind, size_t length)
{
    CUdeviceptr address;
    if (kind == PINNED) {
        GPU_CALL(cuMemHostAlloc, (void **)&address, length, 0);
    } else if (kind == MANAGED) {
        GPU_CALL(cuMemAllocManaged, &address, length, CU_MEM_ATTACH_GLOBAL);
    } else if (kind == POOL) {
        GPU_CALL(cuMemAllocAsync, &address, length, NULL);
        GPU_CALL(cuStreamSynchronize, NULL);
    } else {
        GPU_CALL(cuMemAlloc, &address, length);
    }
    return (void *)address;
}

static void release(enum memory kind, void *address)
{
    if (kind == PINNED) {
        GPU_CALL(cuMemFreeHost, address);
    } else {
        GPU_CALL(cuMemFree, (CUdeviceptr)address);
    }
}

static void copy(void *to, const void *from, size_t length)
{
    GPU_CALL(cuMemcpy, (CUdeviceptr)to, (CUdeviceptr)from, length);
    GPU_CALL(cuStreamSynchronize, NULL);
}

static void fill(void *to, int value, size_t length)
{
    GPU_CALL(cuMemsetD8, (CUdeviceptr)to, value, length);
    GPU_CALL(cuStreamSynchronize, NULL);
}

static const char *const fallible[] = {
    "cuStreamCreate",    "cuMemHostAlloc",     "cuEventCreate",
    "cuIpcGetMemHandle", "cuIpcOpenMemHandle", "cuMemGetAddressRange",
    "cuCtxPushCurrent",  "cuCtxGetId",         "cuPointerGetAttributes",
    "cuMemcpyAsync",     "cuEventRecord",      "cuEventQuery",
    "cuEventSynchronize", "copy",              NULL,
};

const struct vendor cuda_vendor = {
    "libcuda.so.1", "cuda_copy", UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED,
    fallible, start, use, thread_state, allocate, release, copy, fill,
};
