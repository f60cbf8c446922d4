/* Each rank accesses its right-hand neighbour's window in every kind of epoch, and all count on rank 0's. */
#include "check.h"
#include <mpi.h>

#define LARGE 300000
#define TURNS 5

struct contents {
    long fetched, accumulated, locked;
    unsigned char bytes[LARGE];
};

static int rank, size, left, right;

static void exercise(MPI_Win window, struct contents *mine, const MPI_Aint *starts)
{
#define AT(owner, field) owner, starts[owner] + offsetof(struct contents, field)
    unsigned char *in = malloc(LARGE);
    long one = 1, old, before = -1;
    memset(mine, 0, sizeof *mine);

    MPI_Win_fence(0, window);
    MPI_Put(pattern(LARGE, rank), LARGE, MPI_BYTE, AT(right, bytes), LARGE, MPI_BYTE, window);
    MPI_Accumulate(&one, 1, MPI_LONG, AT(0, accumulated), 1, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(0, window);
    CHECK(holds(mine->bytes, LARGE, left));
    MPI_Get(in, LARGE, MPI_BYTE, AT(right, bytes), LARGE, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(holds(in, LARGE, rank));

    MPI_Group all, from, to;
    MPI_Win_get_group(window, &all);
    MPI_Group_incl(all, 1, &left, &from);
    MPI_Group_incl(all, 1, &right, &to);
    MPI_Win_post(from, 0, window);
    MPI_Win_start(to, 0, window);
    MPI_Put(pattern(100, rank + 50), 100, MPI_BYTE, AT(right, bytes), 100, MPI_BYTE, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    CHECK(holds(mine->bytes, 100, left + 50));

    MPI_Win_lock_all(0, window);
    for (int turn = 0; turn < TURNS; turn++, before = old) {
        MPI_Fetch_and_op(&one, &old, MPI_LONG, AT(0, fetched), MPI_SUM, window);
        MPI_Win_flush(0, window);
        CHECK(old > before);
    }
    MPI_Win_unlock_all(window);
    MPI_Barrier(MPI_COMM_WORLD);

    for (int turn = 0; turn < TURNS; turn++) {
        MPI_Request request;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Rget(&old, 1, MPI_LONG, AT(0, locked), 1, MPI_LONG, window, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        old++;
        MPI_Put(&old, 1, MPI_LONG, AT(0, locked), 1, MPI_LONG, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(rank > 0 || (mine->accumulated == size && mine->fetched == size * TURNS && mine->locked == size * TURNS));
}

int main(void)
{
    MPI_Win window;
    struct contents *allocated, *own = malloc(sizeof *own);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
    MPI_Aint *starts = calloc(size, sizeof *starts), start = (MPI_Aint)own;

    MPI_Win_allocate(sizeof *own, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &allocated, &window);
    exercise(window, allocated, starts);
    MPI_Win_free(&window);

    MPI_Win_create(own, sizeof *own, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    exercise(window, own, starts);
    MPI_Win_free(&window);

    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_attach(window, own, sizeof *own);
    MPI_Allgather(&start, 1, MPI_AINT, starts, 1, MPI_AINT, MPI_COMM_WORLD);
    exercise(window, own, starts);
    MPI_Win_detach(window, own);
    MPI_Win_free(&window);

    puts("windows agree");
    return MPI_Finalize();
}
