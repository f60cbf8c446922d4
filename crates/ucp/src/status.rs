//! UCX's status codes, and which one stands for each of drainline's errors.

use std::{
    ffi::{CStr, c_char, c_void},
    fmt::Display,
    ptr,
};

use drainline::{Cause, Denial, Error};

use crate::abi::ucs_status_t;

/// A `ucs_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub ucs_status_t);

/// A `ucs_status_ptr_t`: null for "done", a negative status, or a request.
pub type Returned = *mut c_void;

macro_rules! statuses {
    ($($name:ident = $value:literal, $in_c:literal, $text:literal;)*) => {
        impl Status {
            $(pub const $name: Self = Self($value);)*

            fn text(self) -> &'static CStr {
                match self {
                    $(Self::$name => $text,)*
                    _ => c"Unknown error",
                }
            }
        }

        #[cfg(test)]
        pub const FACTS: &[(&str, u64)] = &[$(($in_c, Status::$name.0 as u64)),*];
    };
}

statuses! {
    OK = 0, "UCS_OK", c"Success";
    IN_PROGRESS = 1, "UCS_INPROGRESS", c"Operation in progress";
    NO_RESOURCE = -2, "UCS_ERR_NO_RESOURCE", c"The operation cannot complete at once";
    IO_ERROR = -3, "UCS_ERR_IO_ERROR", c"Input/output error";
    NO_MEMORY = -4, "UCS_ERR_NO_MEMORY", c"Out of memory";
    INVALID_PARAM = -5, "UCS_ERR_INVALID_PARAM", c"Invalid parameter";
    UNREACHABLE = -6, "UCS_ERR_UNREACHABLE", c"The peer cannot be reached";
    INVALID_ADDR = -7, "UCS_ERR_INVALID_ADDR", c"Invalid address";
    TRUNCATED = -9, "UCS_ERR_MESSAGE_TRUNCATED", c"Message truncated";
    NO_ELEM = -12, "UCS_ERR_NO_ELEM", c"No such element";
    NO_DEVICE = -14, "UCS_ERR_NO_DEVICE", c"No such device";
    BUSY = -15, "UCS_ERR_BUSY", c"The worker has work to do";
    CANCELED = -16, "UCS_ERR_CANCELED", c"Request canceled";
    OUT_OF_RANGE = -19, "UCS_ERR_OUT_OF_RANGE", c"The access lies outside the mapped memory";
    TIMED_OUT = -20, "UCS_ERR_TIMED_OUT", c"The deadline passed";
    UNSUPPORTED = -22, "UCS_ERR_UNSUPPORTED", c"Unsupported operation";
    REJECTED = -23, "UCS_ERR_REJECTED", c"The peer refused the operation";
    NOT_CONNECTED = -24, "UCS_ERR_NOT_CONNECTED", c"The endpoint is closed";
    CONNECTION_RESET = -25, "UCS_ERR_CONNECTION_RESET", c"The peer has gone";
    ENDPOINT_TIMEOUT = -80, "UCS_ERR_ENDPOINT_TIMEOUT", c"The peer does not answer";
}

impl Status {
    /// Logs why this status is being returned.
    #[cold]
    pub fn because(self, reason: impl Display) -> Self {
        log::error!("{reason}");
        self
    }

    /// Refuses `feature` by name.
    #[cold]
    pub fn unsupported(feature: impl Display) -> Self {
        Self::UNSUPPORTED.because(format_args!("{feature} is not supported"))
    }

    /// The status of a call that has no other result.
    pub fn of(result: Result<(), Self>) -> Self {
        result.err().unwrap_or(Self::OK)
    }

    #[inline(always)]
    pub fn returned(self) -> Returned {
        ptr::without_provenance_mut(isize::from(self.0) as usize)
    }

    /// The status in what a call returned, which is [`IN_PROGRESS`](Self::IN_PROGRESS) for a request.
    #[inline(always)]
    pub fn in_returned(returned: Returned) -> Self {
        i8::try_from(returned.addr() as isize).map_or(Self::IN_PROGRESS, Self)
    }
}

impl From<Cause> for Status {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Closed | Cause::Died => Self::CONNECTION_RESET,
            Cause::Absent | Cause::Unreachable(_) => Self::UNREACHABLE,
            Cause::ConnectTimedOut | Cause::Device(_) => Self::ENDPOINT_TIMEOUT,
            Cause::CloseTimedOut => Self::TIMED_OUT,
            Cause::Aborted => Self::CANCELED,
            Cause::NoRoom | Cause::Denied(Denial::Revoked) => Self::REJECTED,
            Cause::Denied(Denial::OutOfBounds) => Self::OUT_OF_RANGE,
            Cause::Denied(_) => Self::INVALID_PARAM,
            _ => Self::IO_ERROR,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Cancelled | Error::Unmatched(_) => Self::CANCELED,
            Error::TimedOut => Self::TIMED_OUT,
            Error::Truncated { .. } => Self::TRUNCATED,
            Error::SendingClosed(_) | Error::StaleHandle => Self::NOT_CONNECTED,
            Error::PeerClosed(_) => Self::CONNECTION_RESET,
            Error::Incomplete { cause, .. }
            | Error::PeerFailed { cause, .. }
            | Error::Undelivered { cause, .. } => cause.into(),
            Error::Denied { denial, .. } => Cause::Denied(denial).into(),
            Error::OutOfMemory(_) => Self::NO_MEMORY,
            _ => Self::IO_ERROR,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: Status) -> *const c_char {
    status.text().as_ptr()
}
