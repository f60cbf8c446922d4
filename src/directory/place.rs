//! Where a worker can be found by those who do not have its address.

use std::{fmt, path::PathBuf};

use rustix::net::SocketAddrUnix;

/// The longest secret, in bytes.
pub(super) const LONGEST_SECRET: usize = 255;

/// Somewhere to [listen](crate::Worker::listen), and to [dial](crate::Worker::dial).
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// A name of up to 80 bytes, known only to this user on this host and in this network namespace.
    Name(String),
    /// A Unix socket, for this user. Containers that mount its folder can use shared memory through it.
    Path(PathBuf),
    /// A TCP port, for whoever has the secret. The secret and the worker's address cross the network unencrypted.
    Tcp {
        /// `host:port`. Listening on port 0 picks a free one.
        socket: String,
        /// From 1 to 255 bytes.
        secret: String,
    },
}

impl Place {
    /// [`Place::Name`].
    pub fn name(name: impl Into<String>) -> Self {
        Self::Name(name.into())
    }

    /// [`Place::Path`].
    pub fn path(path: impl Into<PathBuf>) -> Self {
        Self::Path(path.into())
    }

    /// [`Place::Tcp`].
    pub fn tcp(socket: impl Into<String>, secret: impl Into<String>) -> Self {
        Self::Tcp { socket: socket.into(), secret: secret.into() }
    }

    /// The place as the system names it.
    pub(super) fn resolve(&self) -> std::io::Result<Resolved<'_>> {
        let invalid = |complaint| std::io::Error::new(std::io::ErrorKind::InvalidInput, complaint);
        match self {
            Self::Name(name) if !(1..=80).contains(&name.len()) => {
                Err(invalid("a name has from 1 to 80 bytes"))
            }
            Self::Name(name) => {
                let name = format!("drainline/{}/{name}", rustix::process::geteuid().as_raw());
                Ok(Resolved::Unix(SocketAddrUnix::new_abstract_name(name.as_bytes())?))
            }
            Self::Path(path) => SocketAddrUnix::new(path)
                .map(Resolved::Unix)
                .map_err(|_| invalid("a socket's path has at most 108 bytes")),
            Self::Tcp { secret, .. } if !(1..=LONGEST_SECRET).contains(&secret.len()) => {
                Err(invalid("a secret has from 1 to 255 bytes"))
            }
            Self::Tcp { socket, secret } => {
                Ok(Resolved::Tcp { socket: socket.trim(), secret: secret.as_bytes() })
            }
        }
    }
}

pub(super) enum Resolved<'a> {
    Unix(SocketAddrUnix),
    Tcp { socket: &'a str, secret: &'a [u8] },
}

/// It leaves the secret out.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "the name {name:?}"),
            Self::Path(path) => path.display().fmt(f),
            Self::Tcp { socket, .. } => f.write_str(socket),
        }
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Place({self})")
    }
}
