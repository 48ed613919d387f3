/* Loads the fatbin that it is given, and launches pick({texture, 0}, 0, out). */
#include <cuda.h>
#include <stdio.h>

int main(int count, char **words) {
    static _Alignas(8) char image[8192];
    CUcontext context; CUdeviceptr out; CUmodule module; CUfunction pick; CUarray array;
    CUtexObject textures[2] = {0};
    float texel = 1.5f;
    unsigned index = 0;
    CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_HOST, .srcHost = &texel, .srcPitch = 4,
                          .dstMemoryType = CU_MEMORYTYPE_ARRAY, .WidthInBytes = 4, .Height = 1};
    return !fread(image, 1, sizeof image, fopen(words[count - 1], "rb"))
        || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)
        || cuMemAlloc(&out, 8) || cuModuleLoadData(&module, image) || cuModuleGetFunction(&pick, module, "pick")
        || cuArrayCreate(&array, &(CUDA_ARRAY_DESCRIPTOR){1, 1, CU_AD_FORMAT_FLOAT, 1})
        || (copy.dstArray = array, cuMemcpy2D(&copy))
        || cuTexObjectCreate(textures, &(CUDA_RESOURCE_DESC){.res.array.hArray = array}, &(CUDA_TEXTURE_DESC){0}, NULL)
        || cuLaunchKernel(pick, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){textures, &index, &out}, NULL)
        || cuCtxSynchronize();
}
