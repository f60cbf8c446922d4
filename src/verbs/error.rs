//! What can go wrong on the control path.

use std::io;

use drainline_rdma_core_sys::LoadError;
use rustix::process::{Resource, getrlimit};

/// A failure to find, open or configure an RDMA device.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs or libmlx5 is missing or too old.
    #[error(transparent)]
    Library(#[from] LoadError),
    /// The kernel offers no RDMA interface.
    #[error("the kernel has no RDMA support; load the ib_uverbs module and the adapter's driver")]
    NoKernelSupport,
    /// The kernel knows of no device that a provider library can drive.
    #[error(
        "no RDMA device was found; if there is an adapter, load its kernel driver, install \
         ibverbs-providers, and in a container pass /dev/infiniband in"
    )]
    NoDevice,
    /// There are devices, but no port will do. Holds the reason for each.
    #[error("no RDMA port can be used: {}", .0.join("; "))]
    NoUsablePort(Vec<String>),
    /// Memory could not be pinned.
    #[error("cannot {action}: {cause}; {}", memlock_advice(*.limit))]
    LockedMemory {
        /// What was tried, with the size asked for.
        action: String,
        /// The process's locked-memory limit in bytes, if it has one.
        limit: Option<u64>,
        /// The system's error.
        cause: io::Error,
    },
    /// A size or setting is out of range.
    #[error("{what} is {value}, but must be from {least} to {most}")]
    OutOfRange {
        /// The setting.
        what: &'static str,
        /// What was asked for.
        value: usize,
        /// The least that is allowed.
        least: usize,
        /// The most that is allowed.
        most: usize,
    },
    /// The device reported a failure that stops its queues.
    #[error("{0} has failed; see the kernel log, and open the device again")]
    Fatal(&'static str),
    /// The library or the kernel refused a call.
    #[error("cannot {action}: {cause}")]
    Refused {
        /// What was tried.
        action: &'static str,
        /// The system's error.
        cause: io::Error,
    },
}

impl Error {
    /// The failure of a call that pins memory, which the locked-memory limit often explains.
    pub(crate) fn pinning(action: String, cause: io::Error) -> Self {
        Self::LockedMemory { action, limit: getrlimit(Resource::Memlock).current, cause }
    }

    /// The failure of a call that makes an object. Rings are pinned too.
    pub(crate) fn creating(action: &'static str, cause: io::Error) -> Self {
        match cause.raw_os_error() {
            Some(libc::ENOMEM) => Self::pinning(action.to_owned(), cause),
            _ => Self::Refused { action, cause },
        }
    }

    /// Refuses a `value` outside `least..=most`.
    pub(crate) fn check_range(
        what: &'static str,
        value: usize,
        least: usize,
        most: usize,
    ) -> Result<(), Self> {
        if (least..=most).contains(&value) {
            Ok(())
        } else {
            Err(Self::OutOfRange { what, value, least, most })
        }
    }
}

fn memlock_advice(limit: Option<u64>) -> String {
    match limit {
        Some(bytes) => format!(
            "the locked-memory limit is {}; raise it with `ulimit -l`",
            size_in_words(bytes)
        ),
        None => "locked memory is unlimited, so the host or the adapter has run out".to_owned(),
    }
}

/// `bytes` in the largest unit that states it exactly.
pub(super) fn size_in_words(bytes: u64) -> String {
    let unit = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(3) };
    format!("{} {}", bytes >> (10 * unit), ["bytes", "KiB", "MiB", "GiB"][unit as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_registration_states_the_size_the_limit_and_the_cure() {
        let error = Error::LockedMemory {
            action: format!("register {}", size_in_words(64 << 20)),
            limit: Some(64 << 10),
            cause: io::Error::other("out of memory"),
        };
        assert_eq!(
            error.to_string(),
            "cannot register 64 MiB: out of memory; the locked-memory limit is 64 KiB; \
             raise it with `ulimit -l`"
        );
    }
}
