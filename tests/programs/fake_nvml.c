/* Two GPUs, of which the first may not be opened, as NVML would report them. */
int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)0x51;
    return index == 1 ? 0 : 2;
}

int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long memory[3]) {
    memory[0] = 8000, memory[1] = 5000, memory[2] = 3000;
    return handle == (void *)0x51 ? 0 : 2;
}
