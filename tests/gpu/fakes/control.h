/* What every fake driver exports besides its vendor's functions. Tests find these with dlsym.
 *
 * Each call into a fake is a step, named after its function. These steps have the same name in all three:
 *
 *   context   a device context or queue is made     start    a copy is started
 *   pin       host memory is pinned                 copy     a copy runs (a failure shows late, in its event)
 *   export    an IPC handle is made                 finish   a copy may end (a failure holds it back)
 *   open      an IPC handle is opened               peer     one device reaches for another's memory
 *   close     an IPC handle is closed
 *
 * While the step "idle" fails, a kernel of the program's runs, and CUDA waits for it before it closes an IPC handle.
 * Level Zero makes the handles of drivers 26.09 to 26.14, which name their process, if the step "bare_handle" fails.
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

/* The same from another allocator:
 *
 *   virtual   pieces of FAKE_PIECE bytes that export descriptors, as PyTorch's expandable segments
 *   fabric    such pieces that export fabric handles
 *   private   such pieces that export nothing
 *   pool      CUDA's default pool, or one that Level Zero keeps for short allocations
 *   managed   pages that move between the device and the host
 */
#define FAKE_PIECE ((size_t)2 << 20)
void *fake_gpu_alloc_from(const char *allocator, int device, size_t len);

/* Puts new memory under the piece that starts at this address. */
void fake_gpu_replace(void *piece);

/* Only CUDA has these. Its device 0 is an Ampere, whose kernels see a card's writes only after a flush.
 *
 * The first is cudaMemcpy from pageable memory, which lands as late as it may. While a capture lasts, a call that would
 * break it aborts. A reset frees all that a device's context has. */
void fake_gpu_copy_lazily(void *to, const void *from, size_t len);
void fake_gpu_capture(int lasts);
void fake_gpu_reset(int device);

/* Copies at once between any two places. */
void fake_gpu_copy(void *to, const void *from, size_t len);
