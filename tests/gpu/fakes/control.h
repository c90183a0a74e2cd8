/* What every fake driver exports besides its vendor's functions. Tests find these with dlsym.
 *
 * Each call into a fake is a step, named after its function. These steps have the same name in all three:
 *
 *   context   a device context or queue is made     start    a copy is started
 *   pin       host memory is pinned                 copy     a copy runs (a failure shows late, in its event)
 *   export    an IPC handle is made                 finish   a copy may end (a failure holds it back)
 *   open      an IPC handle is opened               peer     one device reaches for another's memory
 *   close     an IPC handle is closed
 */
#pragma once

#include <stddef.h>

/* Replaces the list of steps that fail, which starts as $FAKE_GPU_FAIL. "open,copy:3,pin:2+" fails every open, the
 * third copy from now, and each pin from the second on. */
void fake_gpu_fail(const char *steps);

/* How often a step was taken. "direct" counts copies between device addresses, "in_flight" is the most copies that
 * were under way at once, and "mappings" the IPC handles open now. At exit all counts are appended to the file
 * $FAKE_GPU_COUNTS, as one line of JSON. */
long fake_gpu_count(const char *step);

/* Memory as the program's own runtime would allocate it. Devices count from 0 across drivers. */
void *fake_gpu_alloc(int device, size_t len);
void fake_gpu_free(void *memory);

/* Copies at once between any two places. */
void fake_gpu_copy(void *to, const void *from, size_t len);
