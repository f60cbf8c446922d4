//! A host that is short of something, forbids something or reuses a name, and processes that fault or fork.

use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering::SeqCst};

use drainline::{Cause, Direction, Error, Place, Selector, SetupError, Worker};
use rustix::{
    event::{PollFd, PollFlags, poll},
    mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect},
    process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid},
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::{case, closing::shortfall, harness::*};

pub fn cases() -> Vec<Case> {
    let on_shared_memory = [
        case!(large_messages_arrive_where_reading_another_process_is_denied),
        case!(memory_that_cannot_be_backed_is_an_error_that_gives_the_size),
        case!(a_segment_that_cannot_be_attached_is_an_error_for_its_sender),
        case!(a_sender_that_dies_in_the_middle_of_a_record_holds_up_no_other).ranks(3),
        case!(a_sender_that_stops_in_the_middle_of_a_record_is_not_dead).ranks(3),
        case!(a_forked_child_does_not_hide_the_death_of_its_parent),
    ];
    let apart = [
        case!(a_successor_with_the_same_name_and_process_is_another_peer),
        case!(a_forked_child_gets_errors_and_leaves_the_parent_connected),
    ];
    [&on_shared_memory.map(Case::on_shared_memory)[..], &apart.map(Case::apart)].concat()
}

/// Has the kernel answer the system calls that `rules` match with `action`, for the rest of this process's life.
fn forbid(rules: impl IntoIterator<Item = (i64, Vec<SeccompRule>)>, action: SeccompAction) {
    let (rules, machine) =
        (rules.into_iter().collect(), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, machine).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

fn large_messages_arrive_where_reading_another_process_is_denied(world: &mut World) {
    let denied = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_ptrace];
    forbid(denied.map(|call| (call, Vec::new())), SeccompAction::KillProcess);
    let sends = world.on(A, |w, to| w.post_numbered(to[B], [RENDEZVOUS, 32 << 20]));
    world.on(B, |w, to| w.expect_numbered(to[A], [RENDEZVOUS, 32 << 20]));
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));
}

fn memory_that_cannot_be_backed_is_an_error_that_gives_the_size(world: &mut World) {
    world.on(A, |w, to| {
        forbid([(libc::SYS_fallocate, Vec::new())], SeccompAction::Errno(libc::ENOSPC as u32));
        for len in [ONE_FRAME, RENDEZVOUS] {
            let refusal = w.alloc(len).map(drop).unwrap_err();
            assert!(matches!(refusal, SetupError::Allocation { bytes, .. } if bytes == len));
        }
        let refusal = w.send(to[B], 1, &[], LONG).unwrap_err().to_string();
        assert!(
            refusal.contains("KiB shared segment") && refusal.contains("No space"),
            "{refusal}"
        );
    });
}

fn a_segment_that_cannot_be_attached_is_an_error_for_its_sender(world: &mut World) {
    world.on(B, |_, _| {
        const FLAGS: u8 = 3;
        let shared = libc::MAP_SHARED as u64;
        let is_shared = SeccompCondition::new(
            FLAGS,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(shared),
            shared,
        );
        let rule = SeccompRule::new(vec![is_shared.unwrap()]).unwrap();
        forbid([(libc::SYS_mmap, vec![rule])], SeccompAction::Errno(libc::ENOMEM as u32));
    });
    world.on(A, |w, to| {
        let cause = Cause::Unreachable("it could not map the shared segment");
        assert_eq!(w.send_sync(to[B], 1, &[], LONG), Err(Error::PeerFailed { peer: to[B], cause }));
        let (report, _) = shortfall(w.close(to[B], LONG));
        assert_eq!((report.delivered, report.undelivered), (0, 1));
    });
}

/// Sends message 1 from memory whose second half raises `signal` when it is first read.
fn send_with_a_trap(w: &mut Worker, peer: drainline::Peer, signal: Signal) {
    static TRAP: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
    static SIGNAL: AtomicI32 = AtomicI32::new(0);
    extern "C" fn spring(_: libc::c_int) {
        // SAFETY: both are plain system calls, and the page is the one mapped below.
        unsafe {
            libc::raise(SIGNAL.load(SeqCst));
            libc::mprotect(TRAP.load(SeqCst), 1, libc::PROT_READ);
        }
    }
    let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    SIGNAL.store(signal.as_raw(), SeqCst);
    // SAFETY: the message lies within a new mapping, which is never unmapped and which the handler makes readable.
    let message = unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), 2 * page, access, MapFlags::PRIVATE);
        let trap = start.unwrap().byte_add(page);
        let message =
            std::slice::from_raw_parts_mut(trap.byte_sub(ONE_FRAME / 2).cast(), ONE_FRAME);
        fill(message, 1);
        TRAP.store(trap, SeqCst);
        libc::signal(libc::SIGSEGV, spring as *const () as libc::sighandler_t);
        mprotect(trap, page, MprotectFlags::empty()).unwrap();
        message
    };
    w.try_send(peer, 1, message).unwrap();
}

fn a_sender_that_dies_in_the_middle_of_a_record_holds_up_no_other(world: &mut World) {
    let rank = world.rank;
    world.introduce(A, C);
    world.all_while_killing(A, LONG, |w, to| {
        if rank == A {
            send_with_a_trap(w, to[C], Signal::KILL);
            unreachable!("the message was never read");
        }
    });
    world.on(B, |w, to| w.post_numbered(to[C], [ONE_FRAME; 1000]));
    world.on(C, |w, to| {
        w.expect_numbered(to[B], [ONE_FRAME; 1000]);
        assert_eq!(w.expect_end(to[A]), Error::PeerFailed { peer: to[A], cause: Cause::Died });
    });
}

fn a_sender_that_stops_in_the_middle_of_a_record_is_not_dead(world: &mut World) {
    let (rank, sender) = (world.rank, world.process(A));
    let is_stopped = || {
        let status = std::fs::read_to_string(format!("/proc/{sender}/status")).unwrap();
        status.contains("(stopped)").then_some(())
    };
    world.introduce(A, C);
    world.all(|w, to| match rank {
        A => send_with_a_trap(w, to[C], Signal::STOP),
        B => {
            w.until(|_| is_stopped());
            w.post_numbered(to[C], [ONE_FRAME; 1000]);
        }
        _ => {
            w.expect_numbered(to[B], [ONE_FRAME; 1000]);
            assert_eq!(w.recv(1, &mut [], 2 * SHORT), Err(Error::TimedOut));
            assert_eq!(w.status(to[A]).unwrap().receiving, Direction::Open);
            kill_process(sender, Signal::CONT).unwrap();
            w.expect(1, 1, ONE_FRAME);
        }
    });
}

fn a_successor_with_the_same_name_and_process_is_another_peer(world: &mut World) {
    let (builder, rank, transport) = (world.builder.clone(), world.rank, world.transport);
    let place = Place::name(format!("conformance {}", world.process(B)));
    let mut predecessor = None;
    for life in 0..2 {
        let mut server = world.on(B, |_, _| {
            let mut server = builder.build().unwrap();
            server.listen(&place).unwrap();
            server
        });
        let peer = world.all(|w, _| {
            if rank == B {
                let server = server.as_mut().unwrap();
                let source = server.expect(Selector::ANY, life, ONE_FRAME).source;
                server.close(source, LONG).unwrap();
                return None;
            }
            let peer = w.dial(&place, LONG).unwrap();
            if let Some(old) = predecessor {
                assert_ne!(old, peer);
                w.send_sync(old, 0, &[], LONG).unwrap_err();
            }
            w.send_sync(peer, 0, &pattern(life, ONE_FRAME), LONG).unwrap();
            assert_eq!(w.transport_to(peer).unwrap().unwrap().transport, transport);
            Some(peer)
        });
        predecessor = peer;
        world.on(B, |_, _| drop(server));
    }
}

/// Runs `child` in a forked process, which exits with whether it returned true.
fn fork(child: impl FnOnce() -> bool) -> Pid {
    // SAFETY: this process has one thread, and the child never returns.
    unsafe { Pid::from_raw(libc::fork()).unwrap_or_else(|| libc::_exit((!child()).into())) }
}

fn a_forked_child_gets_errors_and_leaves_the_parent_connected(world: &mut World) {
    world.introduce(A, B);
    let builder = world.builder.clone();
    let send = world.on(A, |w, to| {
        let send = w.post_send(to[B], 1, pattern(1, RENDEZVOUS));
        let done = w.post_flush(to[A]);
        let collector = fork(|| w.test(done).is_none());
        let user = fork(|| {
            w.try_send(to[B], 1, &[]) == Err(Error::StaleHandle) && w.wait(send, LONG).is_none()
        });
        let dropper = fork(|| builder.build().map(|other| *w = other).is_ok());
        let window = w.open_window(to[B], &drainline::WindowKey::from_bytes([1; _])).unwrap();
        let origin = fork(|| {
            let put = w.post_put(&window, 0, vec![0; 8]);
            w.test(put).is_some_and(|put| put.result() == Err(Error::StaleHandle))
        });
        for child in [collector, user, dropper, origin] {
            assert_eq!(
                waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
                Some(0)
            );
        }
        w.send(to[B], 1, &pattern(2, 8), LONG).unwrap();
        send
    });
    world.on(B, |w, to| {
        w.expect(1, 1, RENDEZVOUS);
        w.expect(1, 2, 8);
        assert_eq!(w.status(to[A]).unwrap().receiving, Direction::Open);
    });
    world.on(A, |w, _| w.finish_sends(send));
}

fn a_forked_child_does_not_hide_the_death_of_its_parent(world: &mut World) {
    world.introduce(A, B);
    let witness = world.process(B);
    world.on(A, |_, _| {
        let witness = pidfd_open(witness, PidfdFlags::empty()).unwrap();
        fork(|| poll(&mut [PollFd::new(&witness, PollFlags::IN)], None).is_ok())
    });
    world.kill(A);
    world.on(B, |w, to| {
        assert_eq!(w.expect_end(to[A]), Error::PeerFailed { peer: to[A], cause: Cause::Died })
    });
}
