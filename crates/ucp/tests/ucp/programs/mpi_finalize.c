/* Rank 0 frees its sends and finalizes at once. The others receive all but the last of them. */
#include "check.h"
#include <mpi.h>

#define LARGE (4 << 20)
#define SMALL_ONES 500

static void send_and_forget(void *bytes, int count, MPI_Datatype type, int to, int tag)
{
    MPI_Request request;
    MPI_Isend(bytes, count, type, to, tag, MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
}

int main(void)
{
    int rank, size;
    MPI_Datatype strided;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Type_vector(LARGE / 64, 32, 64, MPI_BYTE, &strided);
    MPI_Type_commit(&strided);
    unsigned char *bytes = pattern(LARGE, rank);

    for (int to = 1; rank == 0 && to < size; to++) {
        send_and_forget(bytes, LARGE, MPI_BYTE, to, 1);
        send_and_forget(bytes, 1, strided, to, 2);
        for (int i = 0; i < SMALL_ONES; i++)
            send_and_forget(bytes + i, 1, MPI_BYTE, to, 3);
        send_and_forget(bytes, LARGE, MPI_BYTE, to, 4);
    }
    if (rank > 0) {
        for (int i = 0; i < SMALL_ONES; i++)
            MPI_Recv(bytes + i, 1, MPI_BYTE, 0, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(bytes, SMALL_ONES, 0));
        MPI_Recv(bytes, LARGE, MPI_BYTE, 0, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < LARGE / 2; i++)
            CHECK(bytes[i] == byte_at(i / 32 * 64 + i % 32, 0));
        MPI_Recv(bytes, LARGE, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(bytes, LARGE, 0));
        puts("freed sends arrived");
    }
    return MPI_Finalize();
}
