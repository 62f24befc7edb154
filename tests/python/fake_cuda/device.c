/* A GPU that only counts: enough of CUDA's runtime, driver and NVML for PyTorch's real caching
 * allocator, which never touches the memory that it hands out. install.py adds every other
 * function, doing nothing. FAKE_CUDA_MIB is the size of each of its two devices, and
 * CUDA_VISIBLE_DEVICES chooses among them by number.
 *
 * A model can train here: each operator allocates what it would on an A100, its kernel is not run,
 * and whatever is copied back to the host is zeros. There is no cuDNN, so PyTorch is told to use
 * its own convolutions and recurrent cells. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, NOT_READY = 600, DEVICE_TO_HOST = 2, DEVICES = 2, MAX_RANGES = 1 << 16 };
#define GRANULE ((size_t)2 << 20)

struct range {
    uintptr_t address;
    size_t bytes;
    int device;
};

static struct range ranges[MAX_RANGES];
static size_t used[DEVICES];
static uintptr_t next_address = 0x7f0000000000, next_handle = 0x1000;
static __thread int current;

/* While this is nonzero, work on streams never finishes, so that frees stay pending. */
int fake_cuda_busy;

static size_t capacity(void) {
    const char *mib = getenv("FAKE_CUDA_MIB");
    return (size_t)(mib ? atol(mib) : 1024) << 20;
}

/* The machine's number for one of the program's devices, or -1 if it has none of that number. */
static int physical(int device) {
    const char *shown = getenv("CUDA_VISIBLE_DEVICES");
    if (!shown) shown = "0,1";
    return device < DEVICES && strlen(shown) > 2u * device ? shown[2 * device] - '0' : -1;
}

static int visible(void) { return (physical(0) >= 0) + (physical(1) >= 0); }

/* As real drivers do, it hands out falling addresses. */
static uintptr_t addresses(size_t bytes) {
    return __atomic_sub_fetch(&next_address, (bytes + GRANULE - 1) / GRANULE * GRANULE, __ATOMIC_RELAXED);
}

/* Pages for an expandable segment have a handle, and take no addresses of their own. */
static int take(uintptr_t *out, size_t bytes, _Bool is_pages) {
    if (bytes > capacity() - used[current]) return OUT_OF_MEMORY;
    for (struct range *range = ranges; range < ranges + MAX_RANGES; range++) {
        if (!range->address) {
            *out = is_pages ? next_handle += 16 : addresses(bytes);
            *range = (struct range){*out, bytes, current};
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

int cudaMalloc(uintptr_t *out, size_t bytes) { return take(out, bytes, 0); }
int cudaFree(uintptr_t address) { return give_back(address); }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = (*total = capacity()) - used[current], 0; }
int cudaGetDeviceCount(int *count) { return *count = visible(), 0; }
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

/* An A100's limits: where each lies in CUDA 13's cudaDeviceProp, and its number as an attribute. */
static const struct { int offset, attribute, value; } LIMITS[] = {
    {296, 8, 48 << 10},    /* shared memory for a block */
    {304, 12, 1 << 16},    /* registers for a block */
    {308, 10, 32},         /* warp size */
    {320, 1, 1024},        /* threads in a block, and along each of its axes */
    {324, 2, 1024},        {328, 3, 1024},  {332, 4, 64},
    {336, 5, INT32_MAX},   {340, 6, 65535}, {344, 7, 65535}, /* blocks along each axis */
    {360, 75, 8},          /* compute capability */
    {384, 16, 108},        /* multiprocessors */
    {596, 38, 40 << 20},   /* L2 cache */
    {604, 39, 2048},       /* threads on a multiprocessor */
    {624, 81, 164 << 10},  /* its shared memory */
    {632, 82, 1 << 16},    /* its registers */
    {672, 97, 163 << 10},  /* the most shared memory that a block can ask for */
    {688, 106, 32},        /* blocks on a multiprocessor */
};

static void turn_cudnn_off(void) {
    void *torch = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
    void *(*context)(void) = dlsym(torch, "_ZN2at13globalContextEv");
    void (*enable)(void *, _Bool) = dlsym(torch, "_ZN2at7Context19setUserEnabledCuDNNEb");
    if (context && enable) enable(context(), 0);
}

int cudaGetDeviceProperties(char *properties, int device) {
    turn_cudnn_off();
    memset(properties, 0, 1008);
    strcpy(properties, "Fake GPU");
    memset(properties + 256, 0xa0 + physical(device), 16); /* its UUID */
    *(size_t *)(properties + 288) = capacity();
    for (size_t n = 0; n < sizeof LIMITS / sizeof *LIMITS; n++) {
        *(int *)(properties + LIMITS[n].offset) = LIMITS[n].value;
    }
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    *value = 0;
    for (size_t n = 0; n < sizeof LIMITS / sizeof *LIMITS; n++) {
        if (LIMITS[n].attribute == attribute) *value = LIMITS[n].value;
    }
    return 0;
}

/* cudaFuncAttributes: three sizes, then the most threads, the registers and two versions. */
int cudaFuncGetAttributes(int *attributes) {
    memcpy(attributes, (int[]){0, 0, 0, 0, 0, 0, 1024, 32, 80, 80, 0, 48 << 10}, 12 * sizeof(int));
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 2, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }

int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
    if (kind == DEVICE_TO_HOST) memset(to, 0, bytes);
    return (void)from, 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind) { return cudaMemcpy(to, from, bytes, kind); }
int cudaHostAlloc(void **out, size_t bytes) { return (*out = calloc(1, bytes)) ? 0 : OUT_OF_MEMORY; }
int cudaFreeHost(void *memory) { return free(memory), 0; }
int cudaPointerGetAttributes(char *attributes) { return memset(attributes, 0, 24), 0; }
int cublasCreate_v2(uintptr_t *out) { return handle(out); }

/* It finds one algorithm. The count is the tenth argument. */
int cublasLtMatmulAlgoGetHeuristic(long a, long b, long c, long d, long e, long f, long g, long h, long i, int *count) {
    return (void)(a | b | c | d | e | f | g | h | i), *count = 1, 0;
}

int nvrtcVersion(int *major, int *minor) { return *major = 13, *minor = 2, 0; }
int nvrtcGetCUBINSize(void *program, size_t *bytes) { return (void)program, *bytes = 1, 0; }
int nvrtcGetPTXSize(void *program, size_t *bytes) { return (void)program, *bytes = 1, 0; }

int cuMemAddressReserve(uintptr_t *out, size_t bytes) { return *out = addresses(bytes), 0; }
int cuMemCreate(uintptr_t *out, size_t bytes) { return take(out, bytes, 1); }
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

/* The recorder's sampler loads this as NVML. It numbers the devices the other way round, as the
 * real one may, and each is as full as if other programs used it. */
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *out) { return *out = DEVICES - 1 - index, index >= DEVICES; }
int nvmlDeviceGetUUID(uintptr_t device, char *uuid) { return strcpy(uuid, device ? "GPU-a1a1a1a1-a1a1" : "GPU-a0a0a0a0-a0a0"), 0; }

int nvmlDeviceGetMemoryInfo(uintptr_t device, size_t memory[3]) {
    memory[0] = capacity(), memory[2] = (size_t)(device ? 700 : 200) << 20;
    return memory[1] = memory[0] - memory[2], 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = DEVICES, 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return (void)device, *count = 0; }
