//! Declares C structs and constants together with the facts that hold them to a header.
//!
//! [`abi!`](crate::abi!) derives the facts from the declarations, so none can go unchecked.

use std::io::{self, Write};
use std::process::{Command, Stdio};

/// A C constant expression, and the value that the bindings take it to have.
pub type Fact = (&'static str, u64);

/// Has the C compiler check `facts` against `header`. For tests: building needs no compiler.
///
/// # Errors
/// The compiler's complaints if a fact is false, or why it could not be run.
pub fn check(header: &str, facts: &[Fact]) -> io::Result<()> {
    let mut source = format!("#include <stddef.h>\n#include <{header}>\n");
    for (expression, value) in facts {
        let claim = format!("({expression}) == {value}ull");
        source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    }
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut input = compiler.stdin.take().expect("stdin was piped");
    let output = std::thread::scope(|scope| {
        scope.spawn(move || input.write_all(source.as_bytes()));
        compiler.wait_with_output()
    })?;
    if output.status.success() {
        Ok(())
    } else {
        Err(io::Error::other(String::from_utf8_lossy(&output.stderr)))
    }
}

/// Declares constants and structs, and a table `FACTS` of what they claim about C.
///
/// A struct is `whole` if it has C's size, or a `prefix` if C's may be longer: either the library
/// allocates it, or a mask says how much of it is in use. `as "..."` gives C's spelling of a field
/// or constant where that differs. A type after a `;` stands for fields that are not used. Every `Default` is all
/// zeroes.
#[macro_export]
macro_rules! abi {
    (
        $(const $constant:ident $(as $expression:literal)?: $type:ty = $value:expr;)*
        ---
        $($extent:ident struct $name:ident {
            $($field:ident $(as $path:literal)?: $field_type:ty),* $(,)? $(; $rest:ty)?
        })*
    ) => {
        $(pub const $constant: $type = $value;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $field_type,)* $(pub unused: $rest)? }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are integers, raw pointers and aggregates of those.
                    unsafe { ::std::mem::zeroed() }
                }
            }
        )*
        /// Every value, size and offset that this module relies on.
        pub const FACTS: &[$crate::abi::Fact] = &[
            $(($crate::abi!(@spell $constant $($expression)?), $constant as u64),)*
            $(
                $crate::abi!(@$extent $name),
                $(
                    (
                        concat!("offsetof(struct ", stringify!($name), ", ",
                            $crate::abi!(@spell $field $($path)?), ")"),
                        ::std::mem::offset_of!($name, $field) as u64,
                    ),
                    (
                        concat!("sizeof(((struct ", stringify!($name), " *)0)->",
                            $crate::abi!(@spell $field $($path)?), ")"),
                        size_of::<$field_type>() as u64,
                    ),
                )*
            )*
        ];
    };
    (@spell $name:ident) => { stringify!($name) };
    (@spell $name:ident $spelling:literal) => { $spelling };
    (@whole $name:ident) => {
        (concat!("sizeof(struct ", stringify!($name), ")"), size_of::<$name>() as u64)
    };
    (@prefix $name:ident) => {
        (concat!("sizeof(struct ", stringify!($name), ") > 0"), 1)
    };
}
