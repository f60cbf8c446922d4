//! Ownership of one libibverbs object.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use super::Error;

/// An object that is destroyed on drop, but only by the process that made it: a forked child
/// shares the device's descriptor, and would destroy the object under its parent.
pub(crate) struct Handle<T> {
    object: NonNull<T>,
    destructor: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    owner: u32,
}

impl<T> Handle<T> {
    /// Takes what a constructor has just returned: an object, or null with `errno` set.
    ///
    /// # Safety
    /// `destructor` must be the one for `object`, and stay sound to call while the handle lives.
    pub(crate) unsafe fn new(
        object: *mut T,
        destructor: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destructor: Some(destructor), owner: std::process::id() })
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Destroys the object now, and says whether it is known to be gone. For use while dropping.
    pub(super) fn destroy(&mut self) -> bool {
        let Some(destructor) = self.destructor.take() else { return false };
        // SAFETY: `new` was promised that the destructor fits, and `take` lets it run only once.
        self.owner == std::process::id() && unsafe { destructor(self.as_ptr()) } == 0
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Judges the status of a verb, which is zero or an `errno` value.
pub(crate) fn check(action: &'static str, status: c_int) -> Result<(), Error> {
    let cause = match status {
        0 => return Ok(()),
        -1 => io::Error::last_os_error(),
        code => io::Error::from_raw_os_error(code.abs()),
    };
    Err(Error::Refused { action, cause })
}
