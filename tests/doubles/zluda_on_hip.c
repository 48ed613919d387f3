/* A test double of ZLUDA that is linked to HIP, and passes calls on as upstream does.
 *
 * It has no compiler. It loads FOLDER/BUILD/GFX.hsaco, where BUILD is fixed when the double is built,
 * and FOLDER is `plain` unless the module's text says `// object: FOLDER`.
 *
 * DOUBLE_CALLS_MORE   each launch calls a function that the emulated HIP lacks, and ignores its failure
 * DOUBLE_NO_CONTEXTS  it has only the primary contexts */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef size_t Word;
#define WORDS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k
#define PASS(ours, theirs) int theirs(); int ours(WORDS) { return theirs(a, b, c, d, e, f, g, h, i, j, k); }
#define REFUSE(name) int name(void) { return 801; }

int hipInit(), hipSetDevice(), hipGetDevice(), hipStreamCreateWithFlags(), hipMalloc(), hipMemsetD8Async(),
    hipStreamSynchronize(), hipDeviceGetName(), hipGetDevicePropertiesR0600(), hipModuleLoadData(),
    hipModuleLaunchKernel(), hipDeviceGetAttribute(), hipMemPrefetchAsync(), rocblas_initialize();

PASS(cuDeviceGetCount, hipGetDeviceCount) PASS(cuDeviceGet, hipDeviceGet) PASS(cuCtxGetDevice, hipGetDevice)
PASS(cuDeviceTotalMem_v2, hipDeviceTotalMem) PASS(cuCtxSynchronize, hipDeviceSynchronize)
PASS(cuModuleUnload, hipModuleUnload) PASS(cuModuleGetFunction, hipModuleGetFunction)
PASS(cuModuleGetGlobal_v2, hipModuleGetGlobal) PASS(cuFuncSetAttribute, hipFuncSetAttribute)
PASS(cuMemFree_v2, hipFree) PASS(cuMemHostAlloc, hipHostMalloc) PASS(cuMemFreeHost, hipFreeHost)
PASS(cuMemcpyHtoD_v2, hipMemcpyHtoD) PASS(cuMemcpyDtoH_v2, hipMemcpyDtoH) PASS(cuMemsetD8_v2, hipMemsetD8)
PASS(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync) PASS(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync)
PASS(cuMemGetAddressRange_v2, hipMemGetAddressRange) PASS(cuStreamSynchronize, hipStreamSynchronize)
PASS(cuEventCreate, hipEventCreateWithFlags) PASS(cuEventRecord, hipEventRecord)
PASS(cuEventSynchronize, hipEventSynchronize) PASS(cuEventElapsedTime, hipEventElapsedTime)
REFUSE(cuArrayCreate_v2) REFUSE(cuArray3DCreate_v2) REFUSE(cuGetErrorString) REFUSE(cuFuncGetAttribute)

/* Upstream zeroes each allocation on a stream that it made with the context: for the primary ones,
 * in cuInit. */
static Word zeroing;

int cuInit(unsigned flags) {
    if (getenv("ZLUDA_CACHE_DIR")) system("mkdir -p \"$ZLUDA_CACHE_DIR\""); /* It stays empty. */
    return hipInit(flags) ?: hipStreamCreateWithFlags(&zeroing, 1);
}
int cuDevicePrimaryCtxRetain(Word *context, int device) { return *context = device + 1, 0; }
int cuCtxSetCurrent(Word context) { return hipSetDevice(context - 1); }
int cuCtxCreate_v2(Word *context, unsigned flags, int device) {
    if (getenv("DOUBLE_NO_CONTEXTS")) return 801;
    return *context = device + 1, hipStreamCreateWithFlags(&zeroing, 1) ?: hipSetDevice(device);
}

int cuMemAlloc_v2(Word *address, Word size) {
    return hipMalloc(address, size) ?: hipMemsetD8Async(*address, 0, size, zeroing) ?: hipStreamSynchronize(zeroing);
}

int cuDeviceGetName(char *name, int room, int device) {
    return hipDeviceGetName(name, room, device) ?: !strcat(name, " [ZLUDA]");
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return attribute == 16 ? hipDeviceGetAttribute(value, 63, device) : 1; /* the multiprocessors */
}

int cuModuleLoadData(Word *module, const char *text) {
    static char object[1 << 20];
    char properties[1472], folder[4096] = "plain", path[8192];
    int device;
    const char *mark = strstr(text, "// object: ");
    if (hipGetDevice(&device) || hipGetDevicePropertiesR0600(properties, device)) return 999;
    if (mark) sscanf(mark, "// object: %4095[^\n]", folder);
    sprintf(path, "%s/%s/%s.hsaco", folder, BUILD, properties + 1160);
    FILE *file = fopen(path, "rb");
    if (!file) return 999;
    memset(object, 0, sizeof object);
    fread(object, 1, sizeof object, file);
    fclose(file);
    return hipModuleLoadData(module, object);
}

int cuLaunchKernel(WORDS) {
    if (getenv("DOUBLE_CALLS_MORE")) hipMemPrefetchAsync();
    return hipModuleLaunchKernel(a, b, c, d, e, f, g, h, i, j, k);
}

int cublasCreate_v2(void) { return rocblas_initialize(); }
