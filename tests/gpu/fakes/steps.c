/* The lock, the counts, and failures on request. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"
#include "core.h"

struct step {
    char name[48];
    long count;
    long first_failure, last_failure;
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct step steps[128];
static size_t step_count;
bool initialized;

int core_lock(void) { return pthread_mutex_lock(&lock); }

void core_unlock(int *unused) { pthread_mutex_unlock(&lock); }

void violated(const char *function, const char *rule) {
    fprintf(stderr, "fake GPU driver: %s: %s\n", function, rule);
    abort();
}

static struct step *step_named(const char *name) {
    for (size_t i = 0; i < step_count; i++)
        if (steps[i].name[0] == name[0] && !strcmp(steps[i].name, name))
            return &steps[i];
    REQUIRE(step_count < sizeof steps / sizeof *steps && strlen(name) < sizeof steps->name, "no room for this step");
    strcpy(steps[step_count].name, name);
    return &steps[step_count++];
}

bool fails(const char *name) {
    struct step *step = step_named(name);
    step->count++;
    return step->first_failure <= step->count && step->count <= step->last_failure;
}

void count_change(const char *name, long by) { step_named(name)->count += by; }

void count_at_least(const char *name, long value) {
    struct step *step = step_named(name);
    if (step->count < value)
        step->count = value;
}

EXPORT long fake_gpu_count(const char *name) {
    LOCKED;
    return step_named(name)->count;
}

EXPORT void fake_gpu_fail(const char *list) {
    LOCKED;
    for (size_t i = 0; i < step_count; i++)
        steps[i].last_failure = 0;
    char *copy = strdup(list), *rest = copy;
    for (char *rule; (rule = strsep(&rest, ",")) && *rule;) {
        struct step *step = step_named(strsep(&rule, ":"));
        step->first_failure = step->count + (rule ? atol(rule) : 1);
        step->last_failure = rule && !strchr(rule, '+') ? step->first_failure : INT64_MAX;
    }
    free(copy);
}

__attribute__((constructor)) static void read_environment(void) { fake_gpu_fail(getenv("FAKE_GPU_FAIL") ?: ""); }

__attribute__((destructor)) static void write_counts(void) {
    LOCKED;
    FILE *file = getenv("FAKE_GPU_COUNTS") ? fopen(getenv("FAKE_GPU_COUNTS"), "a") : NULL;
    if (!file)
        return;
    fputs("{", file);
    for (size_t i = 0; i < step_count; i++)
        fprintf(file, "%s\"%s\": %ld", i ? ", " : "", steps[i].name, steps[i].count);
    fputs("}\n", file);
    fclose(file);
}
