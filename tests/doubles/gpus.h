/* The GPUs of the test doubles. DOUBLE_GPUS is a number of alike GPUs, or a list of
 * ARCHITECTURE/MULTIPROCESSORS: "gfx1036/1,gfx1201/32" is an integrated GPU and a discrete one. */
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char architecture[64]; int multiprocessors; } Gpu;

static int gpu_count(void) {
    const char *list = getenv("DOUBLE_GPUS") ?: "1";
    if (!strchr(list, '/')) return atoi(list);
    int count = 0;
    for (; *list; list++) count += *list == '/';
    return count;
}

static Gpu gpu_at(int ordinal) {
    Gpu gpu = {"gfx1201", 32};
    const char *list = getenv("DOUBLE_GPUS") ?: "1";
    if (!strchr(list, '/')) return gpu;
    while (ordinal--) list = strchr(list, ',') + 1;
    sscanf(list, "%63[^/]/%d", gpu.architecture, &gpu.multiprocessors);
    return gpu;
}

/* DOUBLE_HIP is HIP_VERSION: 60241134 for 6.2.41134. */
static int hip_version(void) { return atoi(getenv("DOUBLE_HIP") ?: "70051831"); }
