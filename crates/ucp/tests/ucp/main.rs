//! Runs C programs, Open MPI and outside test suites on the built library.

mod harness;
mod interface;
mod mpi;
mod mpich;
