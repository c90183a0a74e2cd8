/* Device memory for the C tests, from the fake driver that $GPU_KIND names. */
#pragma once

#include "../harness/kept.h"

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fakes/control.h"

enum gpu_kind { GPU_CUDA, GPU_ZE, GPU_ROCM };

static inline enum gpu_kind gpu_kind(void)
{
    const char *name = getenv("GPU_KIND");

    return !strcmp(name, "cuda") ? GPU_CUDA : !strcmp(name, "ze") ? GPU_ZE : GPU_ROCM;
}

static inline void *gpu_function(const char *name)
{
    static const char *const files[] = {"libcuda.so.1", "libze_loader.so.1", "libhsa-runtime64.so.1"};
    static void *library;

    library = library ? library : dlopen(files[gpu_kind()], RTLD_NOW);
    if (!library || !dlsym(library, name)) {
        fprintf(stderr, "no driver: %s\n", dlerror());
        exit(1);
    }
    return dlsym(library, name);
}

/* FAKE(count)("open") calls fake_gpu_count. */
#define FAKE(name) ((__typeof__(fake_gpu_##name) *)gpu_function("fake_gpu_" #name))

/* Bytes that depend on `seed` and their position, or zeros for seed 0. The caller frees them. */
static inline uint8_t *gpu_pattern(size_t len, unsigned seed)
{
    uint8_t *bytes = calloc(len + 1, 1);

    for (size_t at = 0; seed && at < len; at++)
        bytes[at] = 1 + (at + seed * 37) % 251;
    return bytes;
}

/* These two take host memory as well. */
static inline void *gpu_fill(void *memory, size_t len, unsigned seed)
{
    uint8_t *bytes = gpu_pattern(len, seed);

    FAKE(copy)(memory, bytes, len);
    free(bytes);
    return memory;
}

static inline int gpu_holds(const void *memory, size_t len, unsigned seed)
{
    uint8_t *wanted = gpu_pattern(len, seed), *found = gpu_pattern(len, 0);

    FAKE(copy)(found, memory, len);
    int same = !memcmp(found, wanted, len);
    free(wanted);
    free(found);
    return same;
}

#define HOST (-1)

/* Memory on a device, or on the HOST, that holds a pattern. */
static inline void *gpu_memory(int device, size_t len, unsigned seed)
{
    return gpu_fill(device == HOST ? kept(malloc(len + 1)) : FAKE(alloc)(device, len + 1), len, seed);
}

static inline uint64_t gpu_word(const void *memory)
{
    uint64_t word;

    FAKE(copy)(&word, memory, sizeof word);
    return word;
}

static inline void *gpu_set_word(void *memory, uint64_t word)
{
    FAKE(copy)(memory, &word, sizeof word);
    return memory;
}
