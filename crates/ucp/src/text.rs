//! Strings on their way in from C, and out to it.

use std::{
    borrow::Cow,
    ffi::{CStr, c_char},
    ptr::NonNull,
};

use crate::abi::UCP_ENTITY_NAME_MAX;

/// A terminated string of the caller's, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// # Safety
    /// `text` must be null, or stay a terminated string while this is used.
    pub unsafe fn new(text: *const c_char) -> Self {
        Self(text)
    }

    /// The contents, which are empty for null.
    pub fn read(&self) -> Cow<'_, str> {
        if self.0.is_null() {
            return Cow::default();
        }
        // SAFETY: it came from `new`, or as a string argument from the caller.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy()
    }
}

/// An open stream of the caller's.
#[repr(transparent)]
pub struct Stream(NonNull<libc::FILE>);

impl Stream {
    pub fn print(&self, text: &str) {
        // SAFETY: a `Stream` only ever comes as an argument from the caller, who keeps it open.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0.as_ptr()) };
    }
}

/// The name of a context or worker, as a query gives it.
pub type Name = [u8; UCP_ENTITY_NAME_MAX];

/// As much of `given` as fits, or the library's own name.
pub fn name(given: Option<Text>) -> Name {
    let text = given.as_ref().map_or("drainline".into(), Text::read);
    let mut name = Name::default();
    let len = text.len().min(name.len() - 1);
    name[..len].copy_from_slice(&text.as_bytes()[..len]);
    name
}
