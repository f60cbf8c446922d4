//! Sleeping until a worker has something to do.

use std::{
    ffi::c_int,
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, RawFd},
};

use crate::{status::Status, worker::Worker};

fn refusal(error: io::Error) -> Status {
    Status::IO_ERROR.because(format_args!("cannot prepare a worker to sleep: {error}"))
}

impl Worker {
    fn waker(&self) -> Result<&drainline::Waker, Status> {
        let reason = "the worker's context was not given UCP_FEATURE_WAKEUP";
        self.waker.as_ref().ok_or_else(|| Status::INVALID_PARAM.because(reason))
    }

    fn descriptor(&self) -> Result<RawFd, Status> {
        self.waker()?;
        self.enter(|worker| Ok(worker.state().inner.descriptor().map_err(refusal)?.as_raw_fd()))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, out: &mut MaybeUninit<c_int>) -> Status {
    Status::of(worker.descriptor().map(|descriptor| _ = out.write(descriptor)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> Status {
    Status::of(worker.waker().and_then(|_| {
        worker.enter(|worker| {
            let mut state = worker.state();
            let is_idle = state.inner.arm().map_err(refusal)? && !state.has_news_of_endpoints();
            is_idle.then_some(()).ok_or(Status::BUSY)
        })
    }))
}

/// The lock is not held while sleeping.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> Status {
    Status::of(worker.descriptor().and_then(|fd| match ucp_worker_arm(worker) {
        Status::OK => {
            // SAFETY: there is one entry. A signal only makes the wait short.
            unsafe {
                libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1)
            };
            Ok(())
        }
        Status::BUSY => Ok(()),
        failure => Err(failure),
    }))
}

/// This may come from any thread, whatever the worker's mode.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    Status::of(worker.waker().map(drainline::Waker::wake))
}

/// UCP lets this return early, and its own does at once on x86-64.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem() {
    std::hint::spin_loop();
}
