/* Atomics, compared with what C computes for each type. */

#include "support.h"

#include <complex.h>

#define KEY 1
#define ELEMENTS 3

static struct node *origin, *target;
static void *memory;

static void start(void)
{
    open_pair(hints_for(FI_EP_RDM, FI_ATOMIC | FI_MSG), &origin, &target);
    memory = zeros(8192);
    expose(target, memory, 8192, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
}

/* Runs the form of call that fetches. False if the library does not have the operation for the type. */
static bool fetch(enum fi_datatype type, enum fi_op op, const void *operands, const void *compares, void *results)
{
    size_t most;

    if ((op >= FI_CSWAP ? fi_compare_atomicvalid : fi_fetch_atomicvalid)(origin->ep, type, op, &most))
        return false;
    if (op >= FI_CSWAP)
        POST(fi_compare_atomic(origin->ep, operands, ELEMENTS, NULL, compares, NULL, results, NULL, origin->peer, 0,
                               KEY, type, op, results));
    else
        POST(fi_fetch_atomic(origin->ep, operands, ELEMENTS, NULL, results, NULL, origin->peer, 0, KEY, type, op,
                             results));
    CHECK(most >= ELEMENTS);
    EQUAL(DONE(origin, results).flags, FI_ATOMIC | FI_READ);
    return true;
}

/* What each operation leaves at the target, in terms of its `old` value, the `operand` and the `compare` value. */
#define COMPLEX_OPS \
    case FI_SUM: return old + operand; \
    case FI_PROD: return old * operand; \
    case FI_LOR: return old || operand; \
    case FI_LAND: return old && operand; \
    case FI_LXOR: return !old != !operand; \
    case FI_ATOMIC_READ: return old; \
    case FI_ATOMIC_WRITE: return operand; \
    case FI_CSWAP: return compare == old ? operand : old; \
    case FI_CSWAP_NE: return compare != old ? operand : old;

#define REAL_OPS \
    COMPLEX_OPS \
    case FI_MIN: return operand < old ? operand : old; \
    case FI_MAX: return operand > old ? operand : old; \
    case FI_CSWAP_LE: return compare <= old ? operand : old; \
    case FI_CSWAP_LT: return compare < old ? operand : old; \
    case FI_CSWAP_GE: return compare >= old ? operand : old; \
    case FI_CSWAP_GT: return compare > old ? operand : old;

#define INTEGER_OPS \
    REAL_OPS \
    case FI_BOR: return old | operand; \
    case FI_BAND: return old & operand; \
    case FI_BXOR: return old ^ operand; \
    case FI_MSWAP: return (operand & compare) | (old & ~compare);

/* Defines try_TYPE, which runs every operation that the library accepts for the type and returns their count. */
#define DEFINE_TRY(type, T, OPS) \
    static T expected_##type(enum fi_op op, T old, T operand, T compare) \
    { \
        switch (op) { \
            OPS \
        default: FAIL("operation %d was accepted for %s", op, #type); \
        } \
    } \
    static int try_##type(void) \
    { \
        T olds[ELEMENTS] = {0, (T)-6, 5}, operands[ELEMENTS] = {3, 9, 0}, compares[ELEMENTS] = {0, 2, 1}; \
        T results[ELEMENTS], *news = memory; \
        int accepted = 0; \
        for (enum fi_op op = FI_MIN; op <= FI_MSWAP; op++) { \
            memcpy(news, olds, sizeof olds); \
            if (!fetch(type, op, operands, compares, results)) \
                continue; \
            accepted++; \
            for (int at = 0; at < ELEMENTS; at++) \
                if (results[at] != olds[at] || news[at] != expected_##type(op, olds[at], operands[at], compares[at])) \
                    FAIL("operation %d on %s is wrong in element %d", op, #type, at); \
        } \
        return accepted; \
    }

DEFINE_TRY(FI_INT8, int8_t, INTEGER_OPS)
DEFINE_TRY(FI_UINT8, uint8_t, INTEGER_OPS)
DEFINE_TRY(FI_INT16, int16_t, INTEGER_OPS)
DEFINE_TRY(FI_UINT16, uint16_t, INTEGER_OPS)
DEFINE_TRY(FI_INT32, int32_t, INTEGER_OPS)
DEFINE_TRY(FI_UINT32, uint32_t, INTEGER_OPS)
DEFINE_TRY(FI_INT64, int64_t, INTEGER_OPS)
DEFINE_TRY(FI_UINT64, uint64_t, INTEGER_OPS)
DEFINE_TRY(FI_INT128, __int128, INTEGER_OPS)
DEFINE_TRY(FI_UINT128, unsigned __int128, INTEGER_OPS)
DEFINE_TRY(FI_FLOAT, float, REAL_OPS)
DEFINE_TRY(FI_DOUBLE, double, REAL_OPS)
DEFINE_TRY(FI_LONG_DOUBLE, long double, REAL_OPS)
DEFINE_TRY(FI_FLOAT_COMPLEX, float complex, COMPLEX_OPS)
DEFINE_TRY(FI_DOUBLE_COMPLEX, double complex, COMPLEX_OPS)
DEFINE_TRY(FI_LONG_DOUBLE_COMPLEX, long double complex, COMPLEX_OPS)

CASE(every_operation_on_every_integer)
{
    int (*const tries[])(void) = {try_FI_INT8,   try_FI_UINT8, try_FI_INT16,  try_FI_UINT16, try_FI_INT32,
                                  try_FI_UINT32, try_FI_INT64, try_FI_UINT64, try_FI_INT128, try_FI_UINT128};

    start();
    for (size_t at = 0; at < COUNT(tries); at++)
        EQUAL(tries[at](), 19);
}

CASE(every_operation_on_every_floating_type)
{
    start();
    EQUAL(try_FI_FLOAT(), 15);
    EQUAL(try_FI_DOUBLE(), 15);
    EQUAL(try_FI_LONG_DOUBLE(), 15);
    EQUAL(try_FI_FLOAT_COMPLEX(), 9);
    EQUAL(try_FI_DOUBLE_COMPLEX(), 9);
    EQUAL(try_FI_LONG_DOUBLE_COMPLEX(), 9);

    double complex factor = 3 - 4 * I;
    *(double complex *)memory = 1 + 2 * I;
    POST(fi_atomic(origin->ep, &factor, 1, NULL, origin->peer, 0, KEY, FI_DOUBLE_COMPLEX, FI_PROD, NULL));
    DONE(origin, NULL);
    CHECK(*(double complex *)memory == 11 + 2 * I);
}

CASE(the_small_floating_types_add_and_subtract)
{
    const struct {
        int type;
        uint16_t one, two, three;
    } types[] = {
        {FI_FLOAT16, 0x3c00, 0x4000, 0x4200},
        {FI_BFLOAT16, 0x3f80, 0x4000, 0x4040},
        {FI_FLOAT8_E4M3, 0x38, 0x40, 0x44},
        {FI_FLOAT8_E5M2, 0x3c, 0x40, 0x42},
    };

    start();
    for (size_t at = 0; at < COUNT(types); at++) {
        uint16_t *value = memory;

        *value = types[at].one;
        POST(fi_atomic(origin->ep, &types[at].two, 1, NULL, origin->peer, 0, KEY, types[at].type, FI_SUM, NULL));
        DONE(origin, NULL);
        EQUAL(*value, types[at].three);
        POST(fi_atomic(origin->ep, &types[at].one, 1, NULL, origin->peer, 0, KEY, types[at].type, FI_DIFF, NULL));
        DONE(origin, NULL);
        EQUAL(*value, types[at].two);
    }
}

CASE(every_form_of_call_takes_effect_in_order)
{
    start();
    uint32_t *words = memory, ones[] = {1, 1, 1}, fours[] = {4, 4, 4}, old[3];
    struct fi_ioc operands[] = {{ones, 1}, {ones + 1, 2}}, results[] = {{old, 2}, {old + 2, 1}}, compares = {fours, 3};
    struct fi_rma_ioc places[] = {{0, 2, KEY}, {8, 1, KEY}};
    struct fi_msg_atomic message = {operands, NULL, 2, origin->peer, places, 2, FI_UINT32, FI_SUM, NULL};
    struct fid_ep *ep = origin->ep;

    POST(fi_inject_atomic(ep, ones, 3, origin->peer, 0, KEY, FI_UINT32, FI_SUM));
    POST(fi_atomicv(ep, operands, NULL, 2, origin->peer, 0, KEY, FI_UINT32, FI_SUM, NULL));
    EQUAL(DONE(origin, NULL).flags, FI_ATOMIC | FI_WRITE);
    POST(fi_atomicmsg(ep, &message, 0));
    DONE(origin, NULL);
    POST(fi_fetch_atomicv(ep, operands, NULL, 2, results, NULL, 2, origin->peer, 0, KEY, FI_UINT32, FI_SUM, NULL));
    DONE(origin, NULL);
    CHECK(old[0] == 3 && old[2] == 3 && words[2] == 4);

    POST(fi_compare_atomicv(ep, operands, NULL, 2, &compares, NULL, 1, results, NULL, 2, origin->peer, 0, KEY,
                            FI_UINT32, FI_CSWAP, NULL));
    DONE(origin, NULL);
    CHECK(old[1] == 4 && words[1] == 1);
    POST(fi_fetch_atomicmsg(ep, &message, results, NULL, 2, 0));
    DONE(origin, NULL);
    CHECK(old[2] == 1 && words[2] == 2);
    message.op = FI_CSWAP_GT;
    POST(fi_compare_atomicmsg(ep, &message, &compares, NULL, 1, results, NULL, 2, 0));
    DONE(origin, NULL);
    CHECK(old[0] == 2 && words[0] == 1 && words[3] == 0);
}

CASE(the_reported_limit_is_the_real_one)
{
    start();
    struct fi_atomic_attr attr;
    size_t most;

    OK(fi_atomicvalid(origin->ep, FI_UINT64, FI_BXOR, &most));
    OK(fi_query_atomic(origin->domain, FI_UINT64, FI_BXOR, &attr, 0));
    CHECK(attr.count == most && attr.size == 8);

    void *operands = patterned(8 * (most + 1), 1);
    EQUAL(fi_atomic(origin->ep, operands, most + 1, NULL, origin->peer, 0, KEY, FI_UINT64, FI_BXOR, NULL),
          -FI_EMSGSIZE);
    POST(fi_atomic(origin->ep, operands, most, NULL, origin->peer, 0, KEY, FI_UINT64, FI_BXOR, NULL));
    DONE(origin, NULL);
    CHECK(has_pattern(memory, 8 * most, 1));
}

CASE(meaningless_operations_and_wrong_targets_are_refused)
{
    start();
    struct fi_atomic_attr attr;
    uint64_t one = 1, *only_readable = zeros(8);
    size_t most;

    EQUAL(fi_atomicvalid(origin->ep, FI_FLOAT, FI_BOR, &most), -FI_EOPNOTSUPP);
    EQUAL(fi_atomicvalid(origin->ep, FI_FLOAT_COMPLEX, FI_MIN, &most), -FI_EOPNOTSUPP);
    EQUAL(fi_atomicvalid(origin->ep, FI_UINT64, FI_CSWAP, &most), -FI_EOPNOTSUPP);
    EQUAL(fi_compare_atomicvalid(origin->ep, FI_UINT64, FI_SUM, &most), -FI_EOPNOTSUPP);
    EQUAL(fi_query_atomic(origin->domain, 99, FI_SUM, &attr, FI_FETCH_ATOMIC), -FI_EOPNOTSUPP);
    EQUAL(fi_atomic(origin->ep, &one, 1, NULL, origin->peer, 0, KEY, FI_DOUBLE, FI_BAND, NULL), -FI_EOPNOTSUPP);

    expose(target, only_readable, 8, FI_REMOTE_READ, 2);
    POST(fi_atomic(origin->ep, &one, 1, NULL, origin->peer, 0, 2, FI_UINT64, FI_SUM, &one));
    FAILED(origin, &one, FI_EACCES);
    POST(fi_atomic(origin->ep, &one, 1, NULL, origin->peer, 8192, KEY, FI_UINT64, FI_SUM, &one));
    FAILED(origin, &one, FI_EACCES);
    POST(fi_atomic(origin->ep, &one, 1, NULL, origin->peer, 0, 3, FI_UINT64, FI_SUM, &one));
    FAILED(origin, &one, FI_EKEYREJECTED);
    EQUAL(*only_readable, 0);
}
