/* A GPU that only counts: enough of CUDA's runtime, driver and NVML for PyTorch's real caching
 * allocator, which never touches the memory that it hands out. install.py adds every other
 * function, doing nothing. FAKE_CUDA_MIB is the size of each of its two devices. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, NOT_READY = 600, DEVICES = 2, MAX_RANGES = 1 << 16 };
#define GRANULE ((size_t)2 << 20)

struct range {
    uintptr_t address;
    size_t bytes;
    int device;
};

static struct range ranges[MAX_RANGES];
static size_t used[DEVICES];
static uintptr_t next_address = 0x7e0000000000, next_handle = 0x1000;
static __thread int current;

/* While this is nonzero, work on streams never finishes, so that frees stay pending. */
int fake_cuda_busy;

static size_t capacity(void) {
    const char *mib = getenv("FAKE_CUDA_MIB");
    return (size_t)(mib ? atol(mib) : 1024) << 20;
}

/* As real drivers do, it hands out falling addresses. */
static uintptr_t addresses(size_t bytes) {
    return __atomic_sub_fetch(&next_address, (bytes + GRANULE - 1) / GRANULE * GRANULE, __ATOMIC_RELAXED);
}

static int take(uintptr_t *out, size_t bytes) {
    if (bytes > capacity() - used[current]) return OUT_OF_MEMORY;
    for (struct range *range = ranges; range < ranges + MAX_RANGES; range++) {
        if (!range->address) {
            *range = (struct range){*out = addresses(bytes), bytes, current};
            used[current] += bytes;
            return 0;
        }
    }
    return OUT_OF_MEMORY;
}

static int give_back(uintptr_t address) {
    for (struct range *range = ranges; address && range < ranges + MAX_RANGES; range++) {
        if (range->address == address) {
            used[range->device] -= range->bytes;
            range->address = 0;
            break;
        }
    }
    return 0;
}

static int handle(uintptr_t *out) { return *out = next_handle += 16, 0; }
static int nothing(void) { return 0; }

int cudaMalloc(uintptr_t *out, size_t bytes) { return take(out, bytes); }
int cudaFree(uintptr_t address) { return give_back(address); }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = (*total = capacity()) - used[current], 0; }
int cudaGetDeviceCount(int *count) { return *count = DEVICES, 0; }
int cudaGetDevice(int *device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, 0; }
int cudaDriverGetVersion(int *version) { return *version = 13020, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13020, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return (void)stream, *status = 0; }
int cudaStreamCreateWithPriority(uintptr_t *stream) { return handle(stream); }
int cudaEventCreateWithFlags(uintptr_t *event) { return handle(event); }
int cudaEventQuery(void) { return fake_cuda_busy ? NOT_READY : 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -3, 0; }
const char *cudaGetErrorString(void) { return "fake error"; }
const char *cudaGetErrorName(void) { return "fakeError"; }

/* CUDA 13's cudaDeviceProp: the name, the total memory and the compute capability. */
int cudaGetDeviceProperties(char *properties) {
    memset(properties, 0, 368);
    strcpy(properties, "Fake GPU");
    *(size_t *)(properties + 288) = capacity();
    *(int *)(properties + 360) = 9;
    return 0;
}

int cuMemAddressReserve(uintptr_t *out, size_t bytes) { return *out = addresses(bytes), 0; }
int cuMemCreate(uintptr_t *out, size_t bytes) { return take(out, bytes); }
int cuMemRelease(uintptr_t memory) { return give_back(memory); }
int cuDeviceGetAttribute(int *value) { return *value = 0; }
int cuCtxGetCurrent(uintptr_t *context) { return *context = 1, 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return (void)device, *flags = 0, *active = 1, 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    (void)version, (void)flags;
    void *own = dlsym(dlopen("libfake_device.so", RTLD_NOW), name);
    *function = own ? own : (void *)nothing;
    return status ? *status = 0 : 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = DEVICES, 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return (void)device, *count = 0; }
