/* Each element accesses its right-hand neighbour, and all count on element 0, in the heap and in static data. */
#include "check.h"
#include <shmem.h>

#define LARGE 300000
#define TURNS 20

struct contents {
    long wide, flag, winner;
    int narrow, wins;
    unsigned char bytes[LARGE];
};

static void exercise(struct contents *shared)
{
    int me = shmem_my_pe(), count = shmem_n_pes(), left = (me + count - 1) % count, right = (me + 1) % count;
    unsigned char *in = malloc(LARGE);
    long before = -1;
    memset(shared, 0, sizeof *shared);
    shmem_barrier_all();

    shmem_putmem_nbi(shared->bytes, pattern(LARGE, me), LARGE, right);
    shmem_fence();
    shmem_long_p(&shared->flag, 1, right);
    shmem_long_wait_until(&shared->flag, SHMEM_CMP_EQ, 1);
    CHECK(holds(shared->bytes, LARGE, left));
    shmem_quiet();
    shmem_getmem(in, shared->bytes, LARGE, right);
    CHECK(holds(in, LARGE, me));

    for (int turn = 0; turn < TURNS; turn++) {
        long old = shmem_long_atomic_fetch_add(&shared->wide, 1, 0);
        CHECK(old > before);
        before = old;
        shmem_int_atomic_add(&shared->narrow, 2, 0);
    }
    if (shmem_long_atomic_compare_swap(&shared->winner, 0, me + 1, 0) == 0)
        shmem_int_atomic_inc(&shared->wins, 0);
    shmem_barrier_all();
    CHECK(shmem_long_g(&shared->wide, 0) == count * TURNS && shmem_int_g(&shared->narrow, 0) == 2 * count * TURNS);
    CHECK(shmem_int_atomic_fetch(&shared->wins, 0) == 1);
    shmem_barrier_all();
}

int main(void)
{
    static struct contents in_static_data;
    shmem_init();
    exercise(shmem_malloc(sizeof(struct contents)));
    exercise(&in_static_data);
    puts("elements agree");
    shmem_finalize();
    return 0;
}
