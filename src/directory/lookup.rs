//! Asking at a [`Place`] for the address of the worker that listens there.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    ops::ControlFlow,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{RecvFlags, SocketAddrUnix, recv},
};

use super::{Place, place::Resolved, proof_of};
use crate::{Address, SetupError, fork::Socket, unix};

/// The longest wait between two turns of the caller's, and between tries at a place where nobody listens yet.
const TURN: Duration = Duration::from_millis(5);
/// More than any version's address, so that one of another version is refused by name.
const LONGEST_ANSWER: usize = 1024;

/// A listening worker.
pub(crate) struct Found {
    pub address: Address,
    /// The socket on which it answered, if that is a Unix one.
    pub socket: Option<Socket>,
}

/// Waits up to `timeout` for a listener to be there and to answer. `meanwhile` is called every [`TURN`], and can end
/// the wait.
pub(crate) fn look_up(
    place: &Place,
    timeout: Duration,
    mut meanwhile: impl FnMut() -> ControlFlow<()>,
) -> Result<Found, SetupError> {
    Lookup { start: Instant::now(), timeout: timeout.max(TURN), meanwhile: &mut meanwhile }
        .keep_asking(place)
        .map_err(|source| SetupError::Dial { place: place.to_string(), source })
}

struct Lookup<'a> {
    start: Instant,
    timeout: Duration,
    meanwhile: &'a mut dyn FnMut() -> ControlFlow<()>,
}

impl Lookup<'_> {
    fn keep_asking(&mut self, place: &Place) -> io::Result<Found> {
        use ErrorKind::{ConnectionRefused, Interrupted, NotFound, WouldBlock};
        let resolved = place.resolve()?;
        loop {
            let found = match &resolved {
                Resolved::Unix(name) => self.ask_unix(name),
                Resolved::Tcp { socket, secret } => self.ask_tcp(socket, secret),
            };
            match found.as_ref().map_err(io::Error::kind) {
                Err(ConnectionRefused | NotFound | WouldBlock | Interrupted) => {}
                _ => return found,
            }
            std::thread::sleep(TURN);
            self.give_turn("nobody is listening there")?;
        }
    }

    fn ask_unix(&mut self, name: &SocketAddrUnix) -> io::Result<Found> {
        let socket = unix::connect(name).map_err(|errno| match errno {
            Errno::ACCESS => io::Error::new(
                ErrorKind::PermissionDenied,
                "it is another user's; run both sides under one user ID",
            ),
            errno => errno.into(),
        })?;
        self.await_answer(&socket)?;
        let mut answer = [0; LONGEST_ANSWER];
        match recv(&socket, &mut answer, RecvFlags::empty())? {
            (0, _) => Err(io::Error::new(ErrorKind::ConnectionAborted, "the listener hung up")),
            (length, _) => found(&answer[..length], Some(socket)),
        }
    }

    fn ask_tcp(&mut self, socket: &str, secret: &[u8]) -> io::Result<Found> {
        let mut stream = self.connect_tcp(socket)?;
        stream.write_all(&proof_of(secret))?;
        let (mut answer, mut length) = ([0; LONGEST_ANSWER], 0);
        loop {
            self.await_answer(&stream)?;
            match stream.read(&mut answer[length..])? {
                0 if length == 0 => {
                    let complaint = "the listener refused the secret";
                    return Err(io::Error::new(ErrorKind::PermissionDenied, complaint));
                }
                0 => return found(&answer[..length], None),
                more => length += more,
            }
        }
    }

    /// The listener's kernel completes this, so no worker has to be polled for it.
    fn connect_tcp(&self, socket: &str) -> io::Result<TcpStream> {
        let candidates: Vec<_> = socket.to_socket_addrs()?.collect();
        let mut stream = Err(io::Error::new(ErrorKind::InvalidInput, "the host has no address"));
        for (tried, candidate) in candidates.iter().enumerate() {
            // One address that is silent leaves time for the others.
            let share = self.time_left() / (candidates.len() - tried) as u32;
            stream = stream.or_else(|_| TcpStream::connect_timeout(candidate, share.max(TURN)));
        }
        let stream = stream?;
        // Calling a free port of this host over and over ends in being given that port, and reaching oneself.
        if stream.local_addr()? == stream.peer_addr()? {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Ok(stream)
    }

    fn await_answer(&mut self, socket: &impl AsFd) -> io::Result<()> {
        let turn = Timespec::try_from(TURN).map_err(io::Error::other)?;
        loop {
            self.give_turn(
                "the listener did not answer in time; it answers only while it is polled",
            )?;
            match poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&turn)) {
                Ok(0) | Err(Errno::INTR) => {}
                ready => return Ok(ready.map(drop)?),
            }
        }
    }

    /// Gives the caller a turn, and fails with `complaint` if the wait is over.
    fn give_turn(&mut self, complaint: &'static str) -> io::Result<()> {
        if (self.meanwhile)().is_break() || self.time_left().is_zero() {
            return Err(io::Error::new(ErrorKind::TimedOut, complaint));
        }
        Ok(())
    }

    fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }
}

fn found(answer: &[u8], socket: Option<Socket>) -> io::Result<Found> {
    Ok(Found { address: Address::from_bytes(answer).map_err(io::Error::other)?, socket })
}
