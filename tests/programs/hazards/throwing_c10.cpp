// With LIBRARY, this stands in for PyTorch's libc10.so, and its functions throw. Otherwise it is a
// program that calls them and catches that.
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace c10 {
struct Device { int8_t kind, index; };
void initLogging();
void reportMemoryUsageToProfiler(void *block, int64_t bytes, size_t allocated, size_t reserved, Device device);

#ifdef LIBRARY
void initLogging() { throw 1; }
void reportMemoryUsageToProfiler(void *block, int64_t bytes, size_t allocated, size_t reserved, Device device) {
    throw int(block == (void *)4096 && bytes == 7001 && allocated == 8000 && reserved == 9000 && device.index == -1);
}
#endif
}

#ifndef LIBRARY
int main() {
    int caught = 0;
    try { c10::initLogging(); } catch (int one) { caught += one; }
    try { c10::reportMemoryUsageToProfiler((void *)4096, 7001, 8000, 9000, {0, -1}); } catch (int one) { caught += one; }
    return caught != 2;
}
#endif
