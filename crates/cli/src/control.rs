//! What the coordinator and its ranks say to each other: one JSON value a line, and one reply to each order.

use std::{
    io::{self, BufRead, Read, Write},
    net::TcpStream,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::net::sockopt;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    job::{Duty, Job, Timing},
    machine,
};

const LONGEST_LINE: u64 = 64 << 20;

/// How long a host may stay silent before it is taken for dead.
const PATIENCE: Duration = Duration::from_secs(10);

/// Which library an order is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Side {
    Drainline,
    /// Drainline's own libucp.
    DropIn,
    Rival,
}

/// The variants' comments give their answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// `()`. It comes first. `crowded` says that processors are too few for every rank to spin.
    Begin { rank: usize, crowded: bool },
    /// The library's version.
    Open { side: Side, transport: Option<String>, duty: Duty },
    /// As the task says.
    Task(Side, Task),
    /// The name of drainline's transport between the ranks.
    Transport,
    /// The nanoseconds that a cache line takes to cross.
    Floor,
    /// Lets a run go on from a pause, with what every rank said there. It is answered as that run would be.
    Proceed(Vec<Notes>),
    /// `()`, once drainline has reported the last rank dead.
    NoticeDeath,
    /// `()`, once every worker has been dropped.
    Leave,
}

/// What either library can be told to do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    /// The worker's address.
    Address,
    /// `()`, once every rank's address has been connected to.
    Connect(Vec<Vec<u8>>),
    /// The addresses of that many new workers, which will be idle peers.
    MakeIdlers(usize),
    /// `()`, once these idle peers have each exchanged a message with ranks 0 and 1.
    Greet(Vec<Vec<u8>>),
    /// A [`Step`].
    Run(Job),
    /// `()`, if the close was clean.
    Close,
}

/// What a rank tells the others at a pause, such as addresses or a key.
pub type Notes = Vec<Vec<u8>>;

/// How far a run has got. All ranks pause equally often.
#[derive(Serialize, Deserialize)]
pub enum Step {
    Paused(Notes),
    Done(Timing),
}

/// An answer of the type that its order calls for, or why there is none.
pub type Reply = Result<serde_json::Value, String>;

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// The next message. The end of the stream is an error.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    if from.take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&line)?)
}

/// The first line that each of two hosts sends. Every version has `drainline`.
#[derive(Serialize, Deserialize)]
struct Hello {
    drainline: String,
    /// The running kernel and the processor that the rank is pinned to.
    #[serde(default)]
    seat: (Option<String>, Option<usize>),
    #[serde(default)]
    software_nic: bool,
}

/// What is known of the other host.
pub struct Greeted {
    /// Its rank and ours will compete for one processor.
    pub shares_cpu: bool,
    pub software_nic: bool,
}

/// Readies a connection between two hosts, and refuses another version at its other end.
pub fn greet(stream: &TcpStream, cpu: Option<usize>) -> Result<Greeted> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, PATIENCE / 2)?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(1))?;
    sockopt::set_tcp_user_timeout(stream, PATIENCE.as_millis() as u32)?;
    let ours = Hello {
        drainline: env!("CARGO_PKG_VERSION").into(),
        seat: (machine::read("/proc/sys/kernel/random/boot_id"), cpu),
        software_nic: machine::has_software_nic(),
    };
    stream.set_read_timeout(Some(PATIENCE))?;
    // One byte at a time, so that nothing past the line is taken.
    let theirs: Hello = send(stream, &ours)
        .and_then(|()| receive(&mut io::BufReader::with_capacity(1, stream)))
        .ok()
        .context("the other side did not answer as `drainline bench` does")?;
    stream.set_read_timeout(None)?;
    ensure!(
        theirs.drainline == ours.drainline,
        "the other side is drainline {:?} and this is {:?}; install the same version on both",
        theirs.drainline,
        ours.drainline
    );
    let alone = cpu.is_some() || machine::processors().len() == 1;
    Ok(Greeted { shares_cpu: alone && theirs.seat == ours.seat, software_nic: theirs.software_nic })
}
