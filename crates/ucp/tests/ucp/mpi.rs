//! MPI and OpenSHMEM programs of our own, and NetPIPE, under Debian's Open MPI.

use crate::harness::{BESIDE_UCX, DC_X, RC_X, RC_X_AND_SM, SM, build, needing};

fn program(name: &str) -> String {
    build("mpicc.openmpi", name, "")
}

needing! {
    "needs openmpi-bin, libopenmpi-dev, netpipe-openmpi, ibverbs-providers and iproute2";

    fn threads_of_each_rank_exchange_messages() {
        for run in [SM, RC_X] {
            assert!(run.mpirun(2, &[&program("mpi_threads")]).contains("threads agree"));
        }
    }

    fn sends_that_were_freed_or_never_received_do_not_trouble_finalize() {
        for run in [SM, BESIDE_UCX, RC_X_AND_SM, DC_X] {
            assert!(run.mpirun(4, &[&program("mpi_finalize")]).contains("freed sends arrived"));
        }
    }

    fn windows_of_every_flavour_serve_every_kind_of_epoch() {
        for (run, ranks) in [(SM, 3), (RC_X_AND_SM, 3), (DC_X, 2)] {
            assert!(run.mpirun(ranks, &[&program("mpi_windows")]).contains("windows agree"));
        }
    }

    fn openshmem_puts_gets_and_updates_the_heap_and_static_data() {
        let program = build("oshcc", "shmem", "");
        for (run, ranks) in [(SM, 4), (RC_X_AND_SM, 3), (DC_X, 2)] {
            assert!(run.launch("oshrun", ranks, &[&program]).contains("elements agree"));
        }
    }

    fn netpipe_finds_every_byte_intact() {
        for (run, largest) in [(SM, "4194304"), (RC_X, "262144"), (DC_X, "262144")] {
            let output = run.mpirun(2, &["NPopenmpi", "-i", "-n", "5", "-u", largest]);
            assert!(output.matches("Integrity check passed").count() > 25, "{output}");
            assert!(!output.contains("failed"), "{output}");
        }
    }
}
