/* An OpenSHMEM program. It prints how many other PEs' heaps the first PE can load from directly. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                                              \
    do {                                                                                                              \
        if (!(condition)) {                                                                                           \
            fprintf(stderr, "PE %d, line %d: %s\n", me, __LINE__, #condition);                                        \
            shmem_global_exit(1);                                                                                     \
        }                                                                                                             \
    } while (0)

enum { WORDS = 200000, ROUNDS = 50 };
static int me, pes, next, previous;

/* Static memory is registered and the heap is allocated, so the two take different paths. */
static long static_words[WORDS], static_flag, static_counter, guarded;

static void pass_round_the_ring(long *words, long *flag)
{
    static long out[WORDS], back[WORDS];
    for (long at = 0; at < WORDS; at++)
        out[at] = at * pes + me;
    shmem_long_put(words, out, WORDS, next);
    shmem_fence();
    shmem_long_p(flag, 1, next);
    shmem_long_wait_until(flag, SHMEM_CMP_EQ, 1);
    shmem_long_get(back, words, WORDS, next);
    for (long at = 0; at < WORDS; at++)
        CHECK(words[at] == at * pes + previous && back[at] == out[at]);
    shmem_barrier_all();
}

static void count_together(long *counter)
{
    for (int round = 0; round < ROUNDS; round++) {
        shmem_long_atomic_inc(counter, 0);
        long seen = shmem_long_atomic_fetch(counter, 0), old;
        while ((old = shmem_long_atomic_compare_swap(counter, seen, seen + 2, 0)) != seen)
            seen = old;
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(counter, 0) == 3 * ROUNDS * pes);
}

static void take_turns(long *lock)
{
    for (int round = 0; round < 5; round++) {
        shmem_set_lock(lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&guarded, 0) == 5 * pes);
}

int main(void)
{
    shmem_init();
    me = shmem_my_pe();
    pes = shmem_n_pes();
    next = (me + 1) % pes;
    previous = (me + pes - 1) % pes;
    long *words = shmem_calloc(WORDS, sizeof(long)), *flag = shmem_calloc(1, sizeof(long));
    /* Open MPI picks a lock's home from its address, which is the same in every PE only on the heap. */
    long *counter = shmem_calloc(1, sizeof(long)), *lock = shmem_calloc(1, sizeof(long));
    /* Its shmem_calloc clears the memory after its own barrier. */
    shmem_barrier_all();

    pass_round_the_ring(words, &static_flag);
    pass_round_the_ring(static_words, flag);
    count_together(counter);
    count_together(&static_counter);
    take_turns(lock);

    int mapped = 0;
    for (int pe = 1; me == 0 && pe < pes; pe++) {
        long *direct = shmem_ptr(words, pe);
        CHECK(!direct || direct[0] == pe - 1);
        mapped += direct != NULL;
    }
    if (me == 0)
        printf("mapped %d\n", mapped);
    shmem_finalize();
    return 0;
}
