/* A test double: it forwards to the driver TARGET, but has ZLUDA's gaps and habits. FAULT is an
 * edit, "old=>new", that it makes to each module, as a faulty compiler would. */
#define _GNU_SOURCE
#include <cuda.h>
#include <string.h>

#include "python_hook.h"
#undef cuCtxCreate_v2
#undef cuEventElapsedTime

#ifndef FAULT
#define FAULT ""
#endif

typedef CUresult (*Call)();
static Call target(const char *name) {
    static void *library;
    if (!library) library = dlopen(TARGET, RTLD_NOW | RTLD_DEEPBIND);
    return library ? (Call)dlsym(library, name) : (abort(), NULL);
}

/* No forwarded call has more than four arguments, and all of them fit a register. */
#define FORWARD(name) \
    CUresult forward_##name(size_t a, size_t b, size_t c, size_t d) __asm__(#name); \
    CUresult forward_##name(size_t a, size_t b, size_t c, size_t d) { return target(#name)(a, b, c, d); }
#define ABSENT(name) \
    CUresult absent_##name(void) __asm__(#name); \
    CUresult absent_##name(void) { return fputs("absent call " #name "\n", stderr), CUDA_ERROR_NOT_SUPPORTED; }

FORWARD(cuDeviceGet) FORWARD(cuDeviceGetCount) FORWARD(cuDeviceGetAttribute) FORWARD(cuCtxCreate_v2)
FORWARD(cuCtxSynchronize) FORWARD(cuGetErrorString) FORWARD(cuModuleUnload) FORWARD(cuFuncSetAttribute)
FORWARD(cuMemAlloc_v2) FORWARD(cuMemFree_v2) FORWARD(cuMemHostAlloc) FORWARD(cuMemFreeHost)
FORWARD(cuMemcpyHtoD_v2) FORWARD(cuMemcpyDtoH_v2) FORWARD(cuMemsetD8_v2) FORWARD(cuMemcpy2D_v2)
FORWARD(cuArrayDestroy) FORWARD(cuTexObjectCreate) FORWARD(cuTexObjectDestroy) FORWARD(cuSurfObjectCreate)
FORWARD(cuSurfObjectDestroy) FORWARD(cuEventCreate) FORWARD(cuEventRecord) FORWARD(cuEventElapsedTime)
FORWARD(cuDeviceTotalMem_v2)

ABSENT(cuGetErrorName) ABSENT(cuMemHostRegister_v2) ABSENT(cuMemAllocHost_v2) ABSENT(cuMemAllocManaged)
ABSENT(cuMemCreate) ABSENT(cuLinkCreate_v2) ABSENT(cuFuncGetParamInfo) ABSENT(cuDriverGetVersion)

CUresult cuInit(unsigned flags) {
    ((void (*)(void))python_hook("open_cache"))();
    return target("cuInit")(flags);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    CUresult result = target("cuDeviceGetName")(name, size - 8, device);
    return strcat(name, " [ZLUDA]"), result;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    static const char *(*compile)(const char *, const char *);
    if (!compile) compile = python_hook("compile_module");
    const char *compiled = compile(image, FAULT);
    return compiled && !target("cuModuleLoadData")(module, compiled) ? 0 : CUDA_ERROR_UNKNOWN;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    const char *folder = getenv("D4R_ZLUDA_NATIVE_DIR");
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.hsaco", folder ? folder : "", name);
    FILE *object = folder && !getenv("DOUBLE_MISSES_OVERRIDES") ? fopen(path, "rb") : NULL;
    /* It says that it took the object, and runs the translated kernel all the same. */
    if (object) fclose(object), fprintf(stderr, "[d4r-native] \"%s\" -> %s (test double)\n", name, path);
    return target("cuModuleGetFunction")(function, module, name);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
    if (extra) return CUDA_ERROR_NOT_SUPPORTED;
    return target("cuLaunchKernel")(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra);
}

static int is_normalized(CUarray_format format) { return format == 80 || (format >= 192 && format <= 203); }

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *wanted) {
    return is_normalized(wanted->Format) ? CUDA_ERROR_NOT_SUPPORTED : target("cuArray3DCreate_v2")(array, wanted);
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *wanted) {
    if (is_normalized(wanted->Format) && getenv("DOUBLE_NO_NORMALIZED_FORMATS")) return CUDA_ERROR_NOT_SUPPORTED;
    CUDA_ARRAY3D_DESCRIPTOR full = {wanted->Width, wanted->Height, 0, wanted->Format, wanted->NumChannels,
                                    CUDA_ARRAY3D_SURFACE_LDST};
    return target("cuArray3DCreate_v2")(array, &full);
}
