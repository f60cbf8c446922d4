//! Scripts for the faults that users of other transports have hit, and seeded sweeps.
//!
//! Each script ends in [`Cluster::finish`], so the simulator's checkers hold for it too.

mod closing;
mod flow;
mod handshake;
mod messages;
mod sweeps;
mod windows;

use std::time::Duration;

use drainline::{Cause, Error};
use drainline_sim::{Cluster, Message, Nic, Rank, Settings, Ticket};

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

/// In [`Settings::cramped`]: the messages in a window, and the lengths of messages that take one frame, three,
/// and a rendezvous.
const WINDOW: usize = 4;
const SHORT: usize = 8;
const EAGER: usize = 300;
const LARGE: usize = 2500;

const NICS: [Option<Nic>; 2] = [Some(Nic::Rc), Some(Nic::Dc)];
const TRANSPORTS: [Option<Nic>; 3] = [None, Some(Nic::Rc), Some(Nic::Dc)];

/// A cluster in which rank 0 has a link to every other.
fn linked(settings: Settings) -> Cluster {
    let ranks = settings.ranks;
    let mut cluster = Cluster::new(settings);
    for other in 1..ranks {
        assert_eq!(cluster.probe(0, drainline_sim::Filter::from(other)), Ok(None));
    }
    cluster.run_for(10 * MILLISECOND);
    cluster
}

fn pair(nic: Option<Nic>) -> Cluster {
    linked(Settings::cramped(2, nic, 1))
}

fn send_each(cluster: &mut Cluster, from: Rank, to: Rank, lengths: &[usize]) -> Vec<Ticket> {
    lengths.iter().map(|&len| cluster.send(from, to, Message::of(len))).collect()
}

#[track_caller]
fn result(cluster: &mut Cluster, ticket: Ticket) -> Result<(), Error> {
    cluster.wait(ticket).expect("it never completed").result()
}

/// Why an operation failed.
#[track_caller]
fn cause(cluster: &mut Cluster, ticket: Ticket) -> Cause {
    match result(cluster, ticket) {
        Err(
            Error::PeerFailed { cause, .. }
            | Error::Undelivered { cause, .. }
            | Error::Incomplete { cause, .. },
        ) => cause,
        Err(Error::PeerClosed(_)) => Cause::Closed,
        other => panic!("it ended with {other:?}"),
    }
}

/// How many messages a close says were delivered, were not, and are unknown.
#[track_caller]
fn report(cluster: &mut Cluster, close: Ticket) -> [u64; 3] {
    match result(cluster, close) {
        Err(Error::Undelivered { report, .. }) => {
            [report.delivered, report.undelivered, report.unknown]
        }
        other => [other.map(|()| cluster.outcome(close).unwrap().delivered).unwrap(), 0, 0],
    }
}

/// Returns how many messages were received in the whole run.
#[track_caller]
fn finish(cluster: Cluster) -> usize {
    cluster.finish().unwrap_or_else(|findings| panic!("{findings}")).messages
}
