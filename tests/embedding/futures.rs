//! The worker on tokio.

use std::time::Duration;

use drainline::{Error, Peer, Place, Selector, Worker, tokio::AsyncWorker};
use tokio::{
    task::{LocalSet, spawn_local, yield_now},
    time::timeout,
};

use crate::LONG;

/// Runs `test` with a sender, its handle for the receiver, and the receiver.
fn with_pair(test: impl AsyncFnOnce(AsyncWorker, Peer, AsyncWorker)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let [sender, receiver] =
            [(); 2].map(|()| AsyncWorker::new(Worker::new().unwrap()).unwrap());
        let address = receiver.with(|worker| worker.address());
        let peer = sender.with(|worker| worker.connect(&address)).unwrap();
        timeout(LONG, test(sender, peer, receiver)).await.unwrap();
    });
}

fn payload(number: u64) -> Vec<u8> {
    vec![number as u8; [8, 30_000, 2 << 20][number as usize % 3]]
}

#[test]
fn receives_that_are_dropped_at_every_stage_lose_and_reorder_nothing() {
    const COUNT: u64 = 300;
    with_pair(async |sender, peer, receiver| {
        let sending = spawn_local(async move {
            for number in 0..COUNT {
                sender.send_sync(peer, number, payload(number)).await.result().unwrap();
            }
            sender.close_all(None).await.result().unwrap()
        });
        let (mut random, mut next, mut dropped) = (fastrand::Rng::with_seed(7), 0, 0);
        while next < COUNT {
            let turns = random.u8(..4);
            tokio::select! {
                biased;
                () = async { for _ in 0..turns { yield_now().await } } => dropped += 1,
                message = receiver.recv(Selector::ANY, 4 << 20) => {
                    assert_eq!(message.result().unwrap().tag, next);
                    assert!(message.loan.to_vec() == payload(next));
                    next += 1;
                }
            }
        }
        assert!(dropped > 0);
        assert_eq!(sending.await.unwrap().delivered, COUNT);
    });
}

#[test]
fn a_message_keeps_its_place_however_often_its_receive_is_dropped() {
    with_pair(async |sender, peer, receiver| {
        let receives = [(); 2].map(|()| receiver.recv(Selector::ANY, 64));
        for tag in [1, 2] {
            sender.send_sync(peer, tag, payload(0)).await.result().unwrap();
        }
        drop(receives);
        drop(receiver.recv(Selector::ANY, 64));
        for tag in [1, 2] {
            assert_eq!(receiver.recv(Selector::ANY, 64).await.result().unwrap().tag, tag);
        }
    });
}

#[test]
fn the_message_of_a_dropped_receive_goes_to_one_that_is_already_waiting() {
    with_pair(async |sender, peer, receiver| {
        let (first, other_tag, heir) =
            (receiver.recv(1, 64), receiver.recv(2, 64), receiver.recv(Selector::ANY, 64));
        sender.send_sync(peer, 1, payload(0)).await.result().unwrap();
        drop(first);
        assert_eq!(heir.await.loan.to_vec(), payload(0));
        drop(other_tag);
        assert_eq!(receiver.with(|worker| worker.outstanding()), 0);
    });
}

#[test]
fn a_dial_waits_for_a_listener_on_its_own_thread() {
    with_pair(async |client, _, _| {
        let folder = tempfile::tempdir().unwrap();
        let place = Place::path(folder.path().join("socket"));
        let server = AsyncWorker::new(Worker::new().unwrap()).unwrap();
        let listen = async { server.with(|worker| worker.listen(&place)).unwrap() };
        let (peer, _) = tokio::join!(biased; client.dial(&place, LONG), listen);
        let peer = peer.unwrap();
        let sent = client.send(peer, 1, payload(0)).await;
        assert_eq!((sent.peer, sent.result()), (peer, Ok(())));
        assert_eq!(server.recv(1, 64).await.loan.to_vec(), payload(0));
    });
}

#[test]
fn a_dial_that_is_dropped_does_not_hold_up_the_end_of_its_runtime() {
    let (tell, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        with_pair(async |client, _, _| {
            let folder = tempfile::tempdir().unwrap();
            let nowhere = Place::path(folder.path().join("socket"));
            let dial = client.dial(&nowhere, Duration::MAX);
            assert!(timeout(Duration::from_millis(20), dial).await.is_err());
        });
        tell.send(())
    });
    ended.recv_timeout(LONG).unwrap();
}

#[test]
fn dropped_sends_flushes_and_closes_go_on() {
    with_pair(async |sender, peer, receiver| {
        (0..3).for_each(|number| drop(sender.send(peer, number, payload(number))));
        drop((sender.flush(peer), sender.close(peer, None)));
        let source = receiver.recv(0, 4 << 20).await.result().unwrap().source;
        for number in 1..3 {
            assert!(receiver.recv(number, 4 << 20).await.loan.to_vec() == payload(number));
        }
        assert_eq!(
            receiver.recv(Selector::ANY.from_peer(source), 0).await.result(),
            Err(Error::PeerClosed(source))
        );
    });
}

#[test]
fn a_loan_dropped_while_its_worker_sleeps_goes_back_to_the_sender() {
    with_pair(async |sender, peer, receiver| {
        let mut late = 0;
        for _ in 0..10 {
            let mut send =
                sender.send(peer, 1, sender.with(|worker| worker.alloc(1 << 20)).unwrap());
            let loan = receiver.recv(1, 1 << 20).await.loan;
            assert!(timeout(Duration::from_millis(10), &mut send).await.is_err());
            drop(loan);
            late += usize::from(timeout(Duration::from_millis(400), send).await.is_err());
        }
        assert!(late < 3, "{late} loans waited for a timer");
    });
}
