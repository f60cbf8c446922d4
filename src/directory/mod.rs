//! Handing a worker's address to those who ask at a [`Place`].
//!
//! On a Unix socket, a caller who is the same user is sent the address at once. On TCP it must first send the
//! secret, padded to a fixed length so that every caller is read the same way.

mod lookup;
mod place;

use std::{
    collections::VecDeque,
    fs, io,
    mem::MaybeUninit,
    net::TcpListener,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::FileTypeExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

pub(crate) use lookup::{Found, look_up};
pub use place::Place;
use place::{LONGEST_SECRET, Resolved};
use rustix::{
    event::{
        Timespec,
        epoll::{self, EventFlags},
    },
    io::Errno,
    net::{self, RecvFlags, SendFlags, SocketAddrUnix},
};
use subtle::ConstantTimeEq;

use crate::{Address, fork::Socket, unix};

/// How often a worker that is not sleeping looks for callers.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// The most TCP callers that have yet to send the secret. Another displaces the oldest.
const MOST_UNPROVEN: usize = 256;

/// The secret's length, the secret, and zeros.
type Proof = [u8; 1 + LONGEST_SECRET];

fn proof_of(secret: &[u8]) -> Proof {
    let mut proof = [0; _];
    proof[0] = secret.len() as u8;
    proof[1..=secret.len()].copy_from_slice(secret);
    proof
}

enum Listener {
    Unix { socket: Socket, path: Option<PathBuf> },
    Tcp { socket: Socket, proof: Box<Proof> },
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix { path: Some(path), .. } = self {
            let _ = fs::remove_file(path);
        }
    }
}

struct Unproven {
    socket: Socket,
    expected: Box<Proof>,
    received: Vec<u8>,
}

pub(crate) struct Directory {
    epoll: OwnedFd,
    listeners: Vec<Listener>,
    unproven: VecDeque<Unproven>,
    next_look: Duration,
    /// A listener may have callers that it will not tell of again, for want of descriptors or of places.
    has_backlog: bool,
}

impl Directory {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self {
            epoll,
            listeners: Vec::new(),
            unproven: VecDeque::new(),
            next_look: Duration::ZERO,
            has_backlog: false,
        })
    }

    /// Starts listening, and returns the place with any choice of the system's filled in.
    pub fn listen(&mut self, place: &Place) -> io::Result<Place> {
        let mut bound = place.clone();
        let listener = match (place.resolve()?, &mut bound) {
            (Resolved::Unix(name), Place::Path(path)) => Listener::Unix {
                socket: listen_at(&name, path)?,
                path: Some(std::path::absolute(path)?),
            },
            (Resolved::Unix(name), _) => {
                Listener::Unix { socket: unix::listen(&name)?, path: None }
            }
            (Resolved::Tcp { socket, secret }, bound) => {
                let listener = TcpListener::bind(socket)?;
                listener.set_nonblocking(true)?;
                if let Place::Tcp { socket, .. } = bound {
                    *socket = listener.local_addr()?.to_string();
                }
                Listener::Tcp {
                    socket: OwnedFd::from(listener).into(),
                    proof: Box::new(proof_of(secret)),
                }
            }
        };
        let (Listener::Unix { socket, .. } | Listener::Tcp { socket, .. }) = &listener;
        watch(&self.epoll, socket, EventFlags::ET)?;
        self.listeners.push(listener);
        Ok(bound)
    }

    pub fn wake_source(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn look_at_next_tick(&mut self) {
        self.next_look = Duration::ZERO;
    }

    /// Tells `address` to those who have a right to it. `met` gets the socket of each who came by Unix socket.
    pub fn tick(&mut self, now: Duration, address: &Address, mut met: impl FnMut(Socket)) {
        if now < self.next_look {
            return;
        }
        self.next_look = now + LOOK_INTERVAL;
        let mut space = [MaybeUninit::uninit(); 1];
        let has_news = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
            .is_ok_and(|(ready, _)| !ready.is_empty());
        if !std::mem::take(&mut self.has_backlog) && !has_news {
            return;
        }
        let tell =
            |socket: &Socket| net::send(socket, address.as_bytes(), SendFlags::NOSIGNAL).is_ok();
        for listener in &self.listeners {
            let mut callers = std::iter::from_fn(|| {
                let accepted = match listener {
                    Listener::Unix { socket, .. } => unix::accept(socket),
                    Listener::Tcp { socket, .. } => unix::accept_any(socket),
                };
                self.has_backlog |= accepted.is_err();
                accepted.ok()?
            });
            let Listener::Tcp { proof, .. } = listener else {
                callers.filter(tell).for_each(&mut met);
                continue;
            };
            let before = self.unproven.len();
            self.unproven.extend(
                callers
                    .by_ref()
                    .take(MOST_UNPROVEN)
                    .filter(|socket| watch(&self.epoll, socket, EventFlags::empty()).is_ok())
                    .map(|socket| Unproven {
                        socket,
                        expected: proof.clone(),
                        received: Vec::new(),
                    }),
            );
            self.has_backlog |= self.unproven.len() > before;
        }
        self.unproven.retain_mut(|caller| match caller.read_proof() {
            Some(true) => {
                tell(&caller.socket);
                false
            }
            Some(false) => false,
            None => true,
        });
        self.unproven.drain(..self.unproven.len().saturating_sub(MOST_UNPROVEN));
    }
}

impl Unproven {
    /// Whether the caller has the secret, once that is known.
    fn read_proof(&mut self) -> Option<bool> {
        let mut more: Proof = [0; _];
        match net::recv(&self.socket, &mut more[self.received.len()..], RecvFlags::empty()) {
            Err(Errno::AGAIN | Errno::INTR) => return None,
            Ok((0, _)) | Err(_) => return Some(false),
            Ok((length, _)) => self.received.extend(&more[self.received.len()..][..length]),
        }
        (self.received.len() == more.len()).then(|| self.received.ct_eq(&self.expected[..]).into())
    }
}

fn watch(epoll: &OwnedFd, socket: &Socket, flags: EventFlags) -> rustix::io::Result<()> {
    epoll::add(epoll, socket, epoll::EventData::new_u64(0), EventFlags::IN | flags)
}

/// Listens at a path, taking it over from a listener that was killed.
fn listen_at(name: &SocketAddrUnix, path: &Path) -> io::Result<Socket> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && unix::connect(name).is_err_and(|errno| errno == Errno::CONNREFUSED) {
        fs::remove_file(path)?;
    }
    Ok(unix::listen(name)?)
}
