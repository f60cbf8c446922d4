//! One-sided operations. Most cases run on a window that can be mapped and on one that cannot.

use std::{mem::ManuallyDrop, ptr::NonNull, time::Duration};

use drainline::{
    Atomic, Denial, Error, RemoteWindow, TransportKind, Update, Window, WindowKey, Windows, Worker,
};

use crate::{case, closing::shortfall, harness::*};

pub fn cases() -> Vec<Case> {
    vec![
        case!(puts_and_gets_of_every_size_move_exactly_their_bytes),
        case!(every_update_returns_the_old_word_and_spares_its_neighbours),
        case!(accesses_to_one_peer_take_effect_in_order_across_its_windows),
        case!(updates_by_different_transports_are_atomic_together).ranks(3).apart(),
        case!(an_access_out_of_bounds_or_misaligned_is_denied_alone),
        case!(a_revoked_key_is_an_error_and_touches_nothing),
        case!(serving_a_set_again_disturbs_no_peer),
        case!(a_close_waits_for_accesses_and_refuses_later_ones),
        case!(puts_and_gets_need_nothing_of_a_target_that_has_stopped_polling)
            .only(|row| !matches!(row.transport, TransportKind::Loopback | TransportKind::Ud)),
        case!(a_close_or_an_abort_accounts_for_accesses_that_nobody_serves).apart(),
        case!(a_killed_target_fails_the_accesses_that_await_it).apart(),
    ]
}

const LEN: usize = 2 * RENDEZVOUS;

/// A window of `B`'s, as each process has it.
struct Offered {
    /// It outlives the script, since `B` may reach the end before another rank's last step.
    window: ManuallyDrop<Option<Window>>,
    key: WindowKey,
}

/// Has `B` serve a window that can be mapped, and one over its own memory.
fn offer(world: &mut World) -> [Offered; 2] {
    offer_in(world, &Windows::new())
}

fn offer_in(world: &mut World, windows: &Windows) -> [Offered; 2] {
    world.on(B, |w, _| w.serve(windows));
    [true, false].map(|is_allocated| {
        let window = world.on(B, |_, _| {
            let own = NonNull::from(vec![0u64; LEN / 8].leak()).cast();
            // SAFETY: the memory is never freed, and nothing else refers to it.
            if is_allocated { windows.allocate(LEN) } else { unsafe { windows.expose(own, LEN) } }
                .unwrap()
        });
        let mut key = window.as_ref().map_or([0; _], |window| window.key().to_bytes());
        for word in key.as_chunks_mut().0 {
            let told = world.on(B, |_, _| u64::from_ne_bytes(*word));
            *word = world.share(B, told).to_ne_bytes();
        }
        Offered { window: ManuallyDrop::new(window), key: WindowKey::from_bytes(key) }
    })
}

impl Offered {
    /// Opens it in the process of `A`, and makes the first access, after which the adapter can make others.
    fn open(&self, world: &mut World) -> Option<RemoteWindow> {
        world.on(A, |w, to| {
            let remote = w.open_window(to[B], &self.key).unwrap();
            get(w, &remote, 0, 1).unwrap();
            remote
        })
    }

    fn contents(&self, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.window.as_ref().unwrap().read_at(offset, &mut bytes).unwrap();
        bytes
    }
}

fn get(w: &mut Worker, remote: &RemoteWindow, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
    let op = w.post_get(remote, offset, vec![7; len]);
    let got = w.finish(op);
    got.result().map(|()| got.buffer.into_vec())
}

fn update(
    w: &mut Worker,
    remote: &RemoteWindow,
    offset: u64,
    update: impl Into<Update>,
) -> Result<u64, Error> {
    let op = w.post_update(remote, offset, update);
    w.finish(op).result()
}

fn puts_and_gets_of_every_size_move_exactly_their_bytes(world: &mut World) {
    for offered in offer(world) {
        let remote = offered.open(world);
        let sizes = [0, 1, 8, ONE_FRAME, 8160, 8161, SEVERAL_FRAMES, RENDEZVOUS];
        for (seed, len) in (0..).zip(sizes.into_iter().flat_map(|len| [len; 2])) {
            world.on(A, |w, to| {
                // With the key opened afresh, the target's worker serves even where an adapter could.
                let fresh = || w.open_window(to[B], &offered.key).unwrap();
                let fresh = (seed % 2 == 0).then(fresh);
                let remote = fresh.as_ref().or(remote.as_ref()).unwrap();
                let put = w.post_put(remote, 3, pattern(seed, len));
                check(&get(w, remote, 3, len).unwrap(), seed, len);
                let put = w.finish(put);
                put.result().unwrap();
                check(&put.buffer, seed, len);
            });
            world.on(B, |_, _| {
                check(&offered.contents(3, len), seed, len);
                assert_eq!([offered.contents(2, 1), offered.contents(3 + len as u64, 1)], [[0]; 2]);
            });
        }
    }
}

fn every_update_returns_the_old_word_and_spares_its_neighbours(world: &mut World) {
    macro_rules! run_through {
        ($w:ident, $remote:ident, $word:ty, $offset:expr) => {
            let steps: [(Atomic<$word>, $word); _] = [
                (Atomic::Swap(<$word>::MAX), 0),
                (Atomic::Add(13), <$word>::MAX),
                (Atomic::And(10), 12),
                (Atomic::Or(9), 8),
                (Atomic::Xor(5), 9),
                (Atomic::CompareSwap { expected: 11, new: 1 }, 12),
                (Atomic::CompareSwap { expected: 12, new: 0 }, 12),
            ];
            for (atomic, old) in steps {
                assert_eq!(update($w, $remote, $offset, atomic), Ok(old.into()), "{atomic:?}");
            }
        };
    }
    for offered in offer(world) {
        let remote = offered.open(world);
        world.on(A, |w, _| {
            let remote = remote.as_ref().unwrap();
            run_through!(w, remote, u32, 8);
            run_through!(w, remote, u64, 16);
        });
        world.on(B, |_, _| assert_eq!(offered.contents(0, 32), [0; 32]));
    }
}

fn accesses_to_one_peer_take_effect_in_order_across_its_windows(world: &mut World) {
    let offered = offer(world);
    let remotes = offered.each_ref().map(|offered| offered.open(world));
    world.on(A, |w, to| {
        let (mut random, mut model) = (fastrand::Rng::with_seed(3), [0u64; 2]);
        let (mut gets, mut updates) = (Vec::new(), Vec::new());
        for value in 1..400u64 {
            let which = random.usize(..2);
            let (remote, word) = (remotes[which].as_ref().unwrap(), &mut model[which]);
            match random.u8(..4) {
                0 => {
                    gets.push((w.post_get(remote, 0, vec![0; 8]), *word));
                    continue;
                }
                1 => updates.push((w.post_update(remote, 0, Atomic::Swap(value)), *word)),
                2 if w.try_put(remote, 0, &value.to_ne_bytes()).is_ok() => {}
                _ => _ = w.post_put(remote, 0, value.to_ne_bytes().repeat(random.usize(1..3000))),
            }
            *word = value;
        }
        w.flush(to[B], LONG).unwrap();
        // The flush has completed, so none of these waits.
        for (op, word) in gets {
            assert_eq!(*w.wait(op, Duration::ZERO).unwrap().buffer, word.to_ne_bytes());
        }
        for (op, word) in updates {
            assert_eq!(w.wait(op, Duration::ZERO).unwrap().result(), Ok(word));
        }
    });

    // A store to the mapped window does not overtake a put that waits for the target.
    if world.transport == TransportKind::SharedMemory {
        world.set_polling(B, false);
        world.on(A, |w, _| {
            for remote in remotes.iter().flatten().rev() {
                w.try_put(remote, LEN as u64 - 1, &[1]).unwrap();
            }
        });
        world.on(B, |w, _| {
            assert_eq!(offered[0].contents(LEN as u64 - 1, 1), [0]);
            w.until(|_| (offered[0].contents(LEN as u64 - 1, 1) == [1]).then_some(()));
            assert_eq!(offered[1].contents(LEN as u64 - 1, 1), [1]);
        });
    }
}

/// `A` comes by the row's transport, while `C` maps the window and a thread of `B`'s updates it too.
fn updates_by_different_transports_are_atomic_together(world: &mut World) {
    const EACH: u64 = 500;
    let [offered, _] = offer(world);
    let rank = world.rank;
    world.all(|w, to| {
        let mut local = Worker::builder().transports([TransportKind::Loopback]).build().unwrap();
        let (w, peer) = match rank {
            A => (w, to[B]),
            B => {
                let window = offered.window.as_ref().unwrap();
                let is_finished = || window.update(8, Atomic::Add(0u64)) == Ok(2);
                return std::thread::scope(|scope| {
                    scope.spawn(|| {
                        while !is_finished() {
                            window.update(0, Atomic::Add(1u64 << 32)).unwrap();
                        }
                    });
                    w.until(|_| is_finished().then_some(()));
                });
            }
            _ => {
                let itself = local.connect(&local.address()).unwrap();
                (&mut local, itself)
            }
        };
        let remote = w.open_window(peer, &offered.key).unwrap();
        let adds: Vec<_> =
            (0..EACH).map(|_| w.post_update(&remote, 0, Atomic::Add(1u64))).collect();
        let olds: Vec<_> =
            adds.into_iter().map(|op| w.finish(op).result().unwrap() as u32).collect();
        assert!(olds.is_sorted_by(|earlier, later| earlier < later), "{olds:?}");
        update(w, &remote, 8, Atomic::Add(1u64)).unwrap();
    });
    world.on(B, |_, _| {
        let total = offered.window.as_ref().unwrap().update(0, Atomic::Add(0u64)).unwrap();
        assert_eq!(u64::from(total as u32), 2 * EACH);
    });
}

fn an_access_out_of_bounds_or_misaligned_is_denied_alone(world: &mut World) {
    for offered in offer(world) {
        let remote = offered.open(world);
        world.on(A, |w, to| {
            let (remote, end) = (remote.as_ref().unwrap(), LEN as u64);
            let denied = |denial| Some(Error::Denied { peer: to[B], denial });
            let outside = denied(Denial::OutOfBounds);
            assert_eq!(get(w, remote, end - 1, 2).err(), outside);
            assert_eq!(get(w, remote, u64::MAX, 2).err(), outside);
            assert_eq!(w.try_put(remote, end, &[1]).err(), outside);
            assert_eq!(update(w, remote, end - 4, Atomic::Add(1u64)).err(), outside);
            assert_eq!(update(w, remote, 2, Atomic::Add(1u32)).err(), denied(Denial::Misaligned));

            // A key that claims a longer window gets no more.
            let mut forged = offered.key.to_bytes();
            forged[12] = 1;
            let forged = w.open_window(to[B], &WindowKey::from_bytes(forged)).unwrap();
            w.try_put(&forged, end - 1, &[1, 1]).unwrap();
            assert_eq!(w.flush(to[B], LONG).err(), outside);
            assert_eq!(get(w, remote, end - 1, 1), Ok(vec![0]));
            w.flush(to[B], LONG).unwrap();
        });
    }
    world.on(A, |w, to| assert_eq!(shortfall(w.close(to[B], LONG)).0.undelivered, 2));
}

fn a_revoked_key_is_an_error_and_touches_nothing(world: &mut World) {
    let mut offered = offer(world);
    let remotes = offered.each_ref().map(|offered| offered.open(world));
    let own = world.on(B, |_, _| offered.each_mut().map(|o| o.window.take().unwrap().as_ptr())[1]);
    let transport = world.transport;
    world.on(A, |w, to| {
        let revoked = Some(Error::Denied { peer: to[B], denial: Denial::Revoked });
        for (offered, remote) in offered.iter().zip(remotes.iter().flatten()) {
            assert_eq!(update(w, remote, 0, Atomic::Add(1u64)).err(), revoked);
            let late = w.open_window(to[B], &offered.key).unwrap();
            assert_eq!(get(w, &late, 0, SEVERAL_FRAMES).err(), revoked);
        }
        let put = w.post_put(remotes[1].as_ref().unwrap(), 0, vec![1; 8]);
        let error = w.finish(put).result().err();
        match transport {
            TransportKind::Loopback | TransportKind::SharedMemory | TransportKind::Ud => {
                assert_eq!(error, revoked)
            }
            _ => assert!(matches!(error, Some(Error::PeerFailed { .. })), "{error:?}"),
        }
    });
    // SAFETY: that memory is never freed, and is no longer a window.
    world.on(B, |_, _| assert_eq!(unsafe { own.unwrap().cast::<u64>().read() }, 0));
}

fn serving_a_set_again_disturbs_no_peer(world: &mut World) {
    let windows = Windows::new();
    let remote = offer_in(world, &windows)[0].open(world);
    world.on(B, |w, _| w.serve(&windows));
    world.on(A, |w, _| assert_eq!(get(w, remote.as_ref().unwrap(), 0, 8), Ok(vec![0; 8])));
}

fn a_close_waits_for_accesses_and_refuses_later_ones(world: &mut World) {
    let offered = offer(world);
    let remotes = offered.each_ref().map(|offered| offered.open(world));
    world.on(A, |w, to| {
        for remote in remotes.iter().flatten() {
            w.post_put(remote, 8, pattern(1, RENDEZVOUS));
            w.post_update(remote, 0, Atomic::Add(1u64));
        }
        let close = w.post_close(to[B], LONG);
        for remote in remotes.iter().flatten() {
            assert_eq!(w.try_put(remote, 0, &[9]), Err(Error::SendingClosed(to[B])));
        }
        let completions: Vec<_> = (0..5).map(|_| w.until(Worker::poll)).collect();
        assert!(completions.iter().all(|completion| completion.error().is_none()));
        assert_eq!(completions[4].op(), close.id());
    });
    world.on(B, |_, _| {
        for offered in &offered {
            assert_eq!(offered.contents(0, 8), 1u64.to_ne_bytes());
            check(&offered.contents(8, RENDEZVOUS), 1, RENDEZVOUS);
        }
    });
}

fn puts_and_gets_need_nothing_of_a_target_that_has_stopped_polling(world: &mut World) {
    let offered = offer(world);
    let reachable = if world.transport == TransportKind::SharedMemory { 1 } else { 2 };
    let remotes: Vec<_> = offered[..reachable].iter().map(|offered| offered.open(world)).collect();
    world.stop(B);
    world.on(A, |w, to| {
        for remote in remotes.iter().flatten() {
            w.try_put(remote, 0, &pattern(1, 8)).unwrap();
            w.post_put(remote, 8, pattern(2, RENDEZVOUS));
            check(&get(w, remote, 0, 8).unwrap(), 1, 8);
            check(&get(w, remote, 8, RENDEZVOUS).unwrap(), 2, RENDEZVOUS);
        }
        w.close(to[B], LONG).unwrap();
    });
    world.resume(B, A);
    world.on(B, |_, _| check(&offered[0].contents(8, RENDEZVOUS), 2, RENDEZVOUS));
}

fn a_close_or_an_abort_accounts_for_accesses_that_nobody_serves(world: &mut World) {
    let [_, offered] = offer(world);
    let remote = offered.open(world);
    for aborts in [false, true] {
        world.set_polling(B, false);
        world.on(A, |w, to| {
            let remote = remote.as_ref().unwrap();
            let adds: Vec<_> =
                (0..100).map(|_| w.post_update(remote, 0, Atomic::Add(1u64))).collect();
            let (report, _) =
                shortfall(if aborts { w.abort(to[B]) } else { w.close(to[B], SHORT) });
            assert_eq!(report.undelivered + report.unknown, 100);
            assert!(adds.into_iter().all(|op| w.test(op).unwrap().result().is_err()));
            let address = w.peer_address(to[B]).unwrap();
            assert_eq!(w.connect(&address).unwrap(), to[B]);
        });
        // The answers that come late are not taken for those of later accesses.
        world.set_polling(B, true);
        world.on(A, |w, _| {
            let remote = remote.as_ref().unwrap();
            assert_eq!(update(w, remote, 8, Atomic::Add(1u64)), Ok(aborts.into()));
            assert!(update(w, remote, 0, Atomic::Swap(0u64)).unwrap() < 100);
        });
    }
}

fn a_killed_target_fails_the_accesses_that_await_it(world: &mut World) {
    let [_, offered] = offer(world);
    let remote = offered.open(world);
    world.set_polling(B, false);
    let ops = world.on(A, |w, to| {
        let remote = remote.as_ref().unwrap();
        let add = w.post_update(remote, 0, Atomic::Add(1u64));
        [add.id(), w.post_get(remote, 0, vec![0; RENDEZVOUS]).id(), w.post_flush(to[B]).id()]
    });
    world.kill(B);
    world.on(A, |w, _| {
        for op in ops.unwrap() {
            let error = w.wait(op, LONG).unwrap().error();
            assert!(matches!(error, Some(Error::PeerFailed { .. })), "{error:?}");
        }
    });
}
