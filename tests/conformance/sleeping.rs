//! A sleeping worker is woken by each thing that it could be waiting for, and by nothing else.

use std::{
    iter::repeat_n,
    time::{Duration, Instant},
};

use drainline::{Error, Selector, TransportKind, Worker};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{case, harness::*};

pub fn cases() -> Vec<Case> {
    let sleepy = |case: Case| case.apart().settings(|builder| builder.spin(Duration::ZERO));
    vec![
        sleepy(case!(a_new_peer_its_data_and_its_death_each_wake_the_descriptor)),
        sleepy(case!(freed_room_wakes_a_sender)),
        sleepy(case!(the_end_of_a_detour_wakes_the_receiver)).on_shared_memory(),
        sleepy(case!(traffic_between_workers_that_never_spin_needs_no_timer)),
        sleepy(case!(an_idle_worker_wakes_about_once_a_second)),
        case!(another_thread_wakes_a_wait_and_the_descriptor),
        case!(a_close_deadline_wakes_the_descriptor)
            .apart()
            .settings(|builder| builder.handover_limit(0)),
    ]
}

fn is_readable(w: &mut Worker, within: Duration) -> bool {
    poll(
        &mut [PollFd::new(&w.descriptor().unwrap(), PollFlags::IN)],
        Some(&within.try_into().unwrap()),
    )
    .unwrap()
        > 0
}

/// Arms the worker, past any short first nap.
fn fall_asleep(w: &mut Worker) {
    w.until(|w| (w.arm().unwrap() && !is_readable(w, SHORT)).then_some(()));
}

/// Runs an event loop until `done`, and returns how many of its sleeps were long enough to have needed a timer.
fn long_sleeps_until(w: &mut Worker, mut done: impl FnMut(&mut Worker) -> bool) -> usize {
    let (start, mut long_sleeps) = (Instant::now(), 0);
    while !done(w) {
        assert!(start.elapsed() < LONG);
        long_sleeps += usize::from(w.arm().unwrap() && !is_readable(w, Duration::from_millis(400)));
    }
    long_sleeps
}

/// On shared memory the waking is done by the time the other side's step has ended.
fn assert_woken(w: &mut Worker, transport: TransportKind) {
    assert!(is_readable(
        w,
        if transport == TransportKind::SharedMemory { Duration::ZERO } else { LONG }
    ));
}

fn a_new_peer_its_data_and_its_death_each_wake_the_descriptor(world: &mut World) {
    let transport = world.transport;
    world.set_polling(B, false);
    for number in 0..3 {
        world.on(B, |w, _| fall_asleep(w));
        world.on(A, |w, to| w.try_send(to[B], number, &pattern(number, 8)).unwrap());
        world.on(B, |w, _| {
            assert_woken(w, transport);
            w.expect(number, number, 8);
        });
    }
    let receive = world
        .on(B, |w, to| (w.post_recv(Selector::ANY.from_peer(to[A]), Vec::new()), fall_asleep(w)).0);
    world.kill(A);
    world.on(B, |w, _| {
        assert_woken(w, transport);
        assert!(matches!(w.finish(receive.unwrap()).result(), Err(Error::PeerFailed { .. })));
    });
}

fn freed_room_wakes_a_sender(world: &mut World) {
    let transport = world.transport;
    world.introduce(A, B);
    [A, B].into_iter().for_each(|rank| world.set_polling(rank, false));
    world.on(A, |w, to| {
        w.post_numbered(to[B], repeat_n(8, 3000));
        w.until(|w| {
            while w.poll().is_some() {}
            (w.arm().unwrap() && !is_readable(w, SHORT)).then_some(())
        });
    });
    world.on(B, |w, to| {
        w.expect_numbered(to[A], [8]);
        assert_eq!(
            w.recv(u64::MAX, &mut [], SHORT),
            Err(Error::TimedOut),
            "this takes in all that has come"
        );
    });
    world.on(A, |w, _| assert_woken(w, transport));
}

/// The sender has its memory back only when the receiver has read that end.
fn the_end_of_a_detour_wakes_the_receiver(world: &mut World) {
    let sizes = || repeat_n(3000, 600);
    world.introduce(A, B);
    [A, B].into_iter().for_each(|rank| world.set_polling(rank, false));
    for ended_by_a_send in [false, true] {
        world.on(A, |w, to| {
            let sends = w.post_numbered(to[B], sizes());
            w.flush(to[B], LONG).unwrap();
            w.finish_sends(sends);
        });
        world.on(B, |w, to| {
            w.expect_numbered(to[A], sizes());
            fall_asleep(w);
        });
        world.on(A, |w, to| match ended_by_a_send {
            true => _ = w.post_send(to[B], 0, pattern(0, SEVERAL_FRAMES)),
            false => assert_eq!(w.recv(0, &mut [], SHORT), Err(Error::TimedOut)),
        });
        world.on(B, |w, _| assert_woken(w, TransportKind::SharedMemory));
    }
}

fn traffic_between_workers_that_never_spin_needs_no_timer(world: &mut World) {
    let rounds = scaled(300) as u64;
    let (rank, other) = (world.rank, 1 - world.rank);
    world.introduce(A, B);
    world.all(|w, to| {
        let mut long_sleeps = 0;
        for round in 0..rounds {
            let len = [8, SEVERAL_FRAMES, 3 * RENDEZVOUS][round as usize % 3];
            let op = match (round as usize + rank) % 2 {
                0 => w.post_send_sync(to[other], round, pattern(round, len)).id(),
                _ => w.post_recv(round, Vec::with_capacity(len)).id(),
            };
            long_sleeps += long_sleeps_until(w, |w| {
                w.test(op).is_some_and(|completion| completion.error().is_none())
            });
        }
        assert!(long_sleeps < 5, "{long_sleeps} wake-ups were lost");
    });
}

fn an_idle_worker_wakes_about_once_a_second(world: &mut World) {
    world.introduce(A, B);
    // Until its frames are acknowledged, a `ud` worker is not idle.
    world.all(|w, _| w.flush_all(LONG).unwrap());
    world.on(A, |w, _| {
        fall_asleep(w);
        let (start, mut wakes) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_secs(2) {
            assert!(is_readable(w, LONG) && w.poll().is_none());
            wakes += 1;
            w.arm().unwrap();
        }
        assert!(wakes <= start.elapsed().as_secs() + 1, "it woke {wakes} times");
    });
}

fn another_thread_wakes_a_wait_and_the_descriptor(world: &mut World) {
    world.on(A, |w, _| {
        let waker = w.waker().unwrap();
        fall_asleep(w);
        std::thread::scope(|scope| scope.spawn(|| waker.wake()).join().unwrap());
        assert!(is_readable(w, Duration::ZERO) && !w.arm().unwrap());
        fall_asleep(w);
        for _ in 0..200 {
            std::thread::scope(|scope| {
                scope.spawn(|| waker.wake());
                assert!(w.wait_any(Duration::MAX).is_none());
            });
        }
    });
}

fn a_close_deadline_wakes_the_descriptor(world: &mut World) {
    world.introduce(A, B);
    world.set_polling(B, false);
    world.on(A, |w, to| {
        let mut long_sleeps = 0;
        let b = w.peer_address(to[B]).unwrap();
        for _ in 0..10 {
            w.connect(&b).unwrap();
            w.post_send(to[B], 1, pattern(1, RENDEZVOUS));
            let close = w.post_close(to[B], SHORT);
            long_sleeps += long_sleeps_until(w, |w| {
                std::iter::from_fn(|| w.poll()).any(|done| done.op() == close.id())
            });
        }
        assert!(long_sleeps < 3, "{long_sleeps} deadlines were slept through");
    });
}
