//! Opens a shared library and binds its functions by name and symbol version.
//!
//! rdma-core exports two ABIs under many of its names, so a plain `dlsym` is not enough.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

/// A library or one of its functions is not there.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot load {library}: {cause}; install rdma-core 26 or later (on Debian, {package})")]
pub struct LoadError {
    library: String,
    package: &'static str,
    cause: String,
}

/// An open library. It is never closed, so its functions stay callable.
pub struct Library {
    handle: NonNull<c_void>,
    name: &'static CStr,
    package: &'static str,
}

impl Library {
    /// Opens `name`, which the Debian `package` provides.
    ///
    /// # Safety
    /// The library's initialisers run, and must be sound.
    pub unsafe fn open(name: &'static CStr, package: &'static str) -> Result<Self, LoadError> {
        // SAFETY: the name is a C string, and the caller vouches for the initialisers.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let handle = NonNull::new(handle).ok_or_else(|| last_error(name, package))?;
        Ok(Self { handle, name, package })
    }

    /// The address of `name@version`.
    pub fn symbol(&self, name: &CStr, version: &CStr) -> Result<NonNull<c_void>, LoadError> {
        // SAFETY: the handle is open, and both names are C strings.
        let found = unsafe { libc::dlvsym(self.handle.as_ptr(), name.as_ptr(), version.as_ptr()) };
        NonNull::new(found).ok_or_else(|| last_error(self.name, self.package))
    }
}

fn last_error(library: &CStr, package: &'static str) -> LoadError {
    // SAFETY: `dlerror` gives null or a C string that lasts until this thread's next loader call.
    let cause = unsafe { NonNull::new(libc::dlerror()).map(|text| CStr::from_ptr(text.as_ptr())) };
    LoadError {
        library: library.to_string_lossy().into_owned(),
        package,
        cause: cause.unwrap_or(c"a symbol is null").to_string_lossy().into_owned(),
    }
}

/// Declares a table of a library's functions, with a `get` that loads it once.
#[macro_export]
macro_rules! library {
    (
        $(#[$doc:meta])*
        $table:ident from $file:literal in $package:literal {
            $($version:literal fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        }
    ) => {
        $(#[$doc])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// The functions, loaded on first use.
            pub fn get() -> Result<&'static Self, $crate::LoadError> {
                static TABLE: ::std::sync::OnceLock<Result<$table, $crate::LoadError>> =
                    ::std::sync::OnceLock::new();
                TABLE.get_or_init(Self::load).as_ref().map_err(Clone::clone)
            }

            fn load() -> Result<Self, $crate::LoadError> {
                let (file, package) = ($file, $package);
                // SAFETY: rdma-core's initialisers only register providers.
                let library = unsafe { $crate::Library::open(file, package) }?;
                Ok(Self {$($name: {
                    let name = ::std::ffi::CString::new(stringify!($name)).expect("an identifier");
                    let address = library.symbol(&name, $version)?;
                    // SAFETY: the symbol's version fixes its signature, which is the one declared.
                    unsafe {
                        ::std::mem::transmute::<
                            ::std::ptr::NonNull<::std::ffi::c_void>,
                            unsafe extern "C" fn($($argument),*) $(-> $result)?,
                        >(address)
                    }
                },)*})
            }
        }
    };
}
