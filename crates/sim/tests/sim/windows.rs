//! One-sided accesses among flushes, closes and aborts.

use drainline::{Awaiting, Cause, Denial, Error};
use drainline_sim::{Faults, Verb};

use crate::*;

fn access(cluster: &mut Cluster, verb: Verb) -> Ticket {
    cluster.access(0, 1, verb).unwrap()
}

#[test]
fn an_access_that_was_given_up_is_not_overtaken_by_a_later_one() {
    for nic in NICS {
        let mut cluster = pair(nic);
        let located = access(&mut cluster, Verb::Put(SHORT));
        assert_eq!(result(&mut cluster, located), Ok(()));
        cluster.stop(1);
        access(&mut cluster, Verb::Update);
        cluster.abort(0, 1).unwrap_err();
        cluster.connect(0, 1);
        let later = access(&mut cluster, Verb::Put(SHORT));
        cluster.run_for(SECOND);
        assert_eq!(cluster.outcome(later), None);
        cluster.resume(1);
        assert_eq!(result(&mut cluster, later), Ok(()));
        finish(cluster);
    }
}

#[test]
fn a_denied_put_shows_in_the_flush_that_covers_it_though_an_earlier_one_ends_with_it() {
    let mut cluster = pair(None);
    cluster.open_window(0, 1);
    cluster.replace_window(1);
    [0, 1].into_iter().for_each(|rank| cluster.stop(rank));
    access(&mut cluster, Verb::Update);
    cluster.flush(0, 1);
    access(&mut cluster, Verb::TryPut(SHORT));
    [1, 0].into_iter().for_each(|rank| {
        cluster.resume(rank);
        cluster.run_for(SECOND);
    });
    let [covering, next] = [(); 2].map(|()| cluster.flush(0, 1));
    assert!(matches!(
        result(&mut cluster, covering),
        Err(Error::Denied { denial: Denial::Revoked, .. })
    ));
    assert_eq!(result(&mut cluster, next), Ok(()));
    finish(cluster);
}

#[test]
fn a_close_says_that_it_waits_for_an_access_and_counts_it_at_the_deadline() {
    for nic in TRANSPORTS {
        let mut cluster = pair(nic);
        cluster.stop(1);
        let update = access(&mut cluster, Verb::Update);
        let close = cluster.close(0, 1, TIMEOUT);
        cluster.run_for(SECOND);
        assert_eq!(cluster.status(0, 1).awaiting, Some(Awaiting::Access));
        assert_eq!(report(&mut cluster, close), [0, 0, 1]);
        assert_eq!(cause(&mut cluster, update), Cause::CloseTimedOut);
        finish(cluster);
    }
}

#[test]
fn answers_for_a_dc_link_that_has_failed_are_not_taken_for_those_of_the_next() {
    let mut cluster = Cluster::new(Settings::cramped(2, Some(Nic::Dc), 1));
    [0, 1].into_iter().for_each(|rank| cluster.stop(rank));
    access(&mut cluster, Verb::Update);
    cluster.send(1, 0, Message::of(SHORT));
    cluster.resume(1);
    cluster.run_for(SECOND);
    cluster.set_faults(Faults { errors: 1000, ..Faults::default() });
    cluster.send(1, 0, Message::of(SHORT));
    cluster.run_for(SECOND);
    cluster.set_faults(Faults::default());
    finish(cluster);
}
