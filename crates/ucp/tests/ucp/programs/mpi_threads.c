/* Four threads of each of two ranks exchange messages and reduce, each on a communicator of its own. */
#include "check.h"
#include <mpi.h>
#include <pthread.h>

#define THREADS 4

static MPI_Comm communicators[THREADS];
static int rank;

static void *exchange(void *argument)
{
    static const int sizes[] = {1, 900, 20000, 300000};
    int thread = (long)argument, sum;
    for (int round = 0; round < 24; round++) {
        int length = sizes[(round + thread) % COUNT(sizes)];
        void *out = pattern(length, thread + round + rank), *in = malloc(length);
        MPI_Request send;
        MPI_Message message;
        MPI_Isend(out, length, MPI_BYTE, !rank, thread, MPI_COMM_WORLD, &send);
        MPI_Mprobe(MPI_ANY_SOURCE, thread, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(in, length, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Allreduce(&length, &sum, 1, MPI_INT, MPI_SUM, communicators[thread]);
        CHECK(holds(in, length, thread + round + !rank) && sum == 2 * length);
        free(in), free(out);
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    CHECK(provided == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (long i = 0; i < THREADS; i++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &communicators[i]);
        CHECK(!pthread_create(&threads[i], NULL, exchange, (void *)i));
    }
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_join(threads[i], NULL));
    puts("threads agree");
    return MPI_Finalize();
}
