/* A test double of the HIP calls that we make ourselves. The size and the offset are those of
 * hipDeviceProp_tR0600 and its gcnArchName in HIP 6.3's hip_runtime_api.h. */
#include "gpus.h"

enum { PROPERTIES_BYTES = 1472, ARCHITECTURE_OFFSET = 1160, INVALID_DEVICE = 101 };

int hipGetDevicePropertiesR0600(char *properties, int ordinal) {
    if (ordinal >= gpu_count() || getenv("DOUBLE_NO_HIP")) return INVALID_DEVICE;
    memset(properties, 0, PROPERTIES_BYTES);
    strcpy(properties + ARCHITECTURE_OFFSET, gpu_at(ordinal).architecture);
    return 0;
}

int hipRuntimeGetVersion(int *version) { return *version = hip_version(), 0; }
