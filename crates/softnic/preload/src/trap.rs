//! Catches stores to the UAR pages. Their file is empty, so each store raises SIGBUS; the handler
//! carries it out and resumes after it.
//!
//! The handler stays installed whatever the program asks for. The program's own action is kept
//! here, reported back to it, and run for every SIGBUS that is not a doorbell.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::{SIGBUS, sighandler_t, siginfo_t, sigset_t};

use crate::client;
use crate::real::interpose;
#[cfg(target_arch = "x86_64")]
use crate::store::skip_store;

type Action = libc::sigaction;

/// The program's action, or null before the trap is installed. Old ones are leaked, because a
/// handler on another thread may be reading them.
static THEIRS: AtomicPtr<Action> = AtomicPtr::new(null_mut());

unsafe extern "C" {
    /// The C library's `sigaction`, under a name that is not interposed.
    fn __sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
}

fn action(handler: sighandler_t, flags: c_int) -> Action {
    // SAFETY: all zeros is a valid action, with an empty mask.
    Action { sa_sigaction: handler, sa_flags: flags, ..unsafe { std::mem::zeroed() } }
}

fn theirs() -> Option<Action> {
    // SAFETY: the pointer is null or leaked, and what it points at never changes.
    unsafe { THEIRS.load(Ordering::Acquire).as_ref() }.copied()
}

fn keep(action: Action) {
    THEIRS.store(Box::leak(Box::new(action)), Ordering::Release);
}

pub fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_RESTART;
        let mut old = action(libc::SIG_DFL, 0);
        // SAFETY: both actions are valid, and the handler has the form that SA_SIGINFO needs.
        unsafe { __sigaction(SIGBUS, &action(on_fault as *const () as _, flags), &mut old) };
        keep(old);
    });
}

/// Only x86-64 stores are decoded. Elsewhere the NIC never asks for the trap.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn skip_store(_: &mut libc::ucontext_t) -> Option<Vec<u8>> {
    None
}

/// A doorbell is a synchronous fault in a driver's code, never inside the allocator or this
/// library, so handling one may lock and allocate.
unsafe extern "C" fn on_fault(_: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid description of the signal and of the interrupted thread.
    unsafe {
        let errno = *libc::__errno_location();
        let rung = (*info).si_code == libc::BUS_ADRERR
            && client::store((*info).si_addr() as usize, || skip_store(&mut *context.cast()));
        *libc::__errno_location() = errno;
        if !rung {
            pass_on(info, context);
        }
    }
}

/// Does what the kernel would have done with the program's own action.
///
/// # Safety
/// The arguments are those of a running SIGBUS handler.
unsafe fn pass_on(info: *mut siginfo_t, context: *mut c_void) {
    static DEFAULT: Action =
        // SAFETY: all zeros is the default action.
        unsafe { std::mem::zeroed() };
    let mut theirs = theirs().unwrap_or(DEFAULT);
    // SAFETY: the program gave the handler with flags that say which form it has. Returning from
    // this signal restores the mask.
    unsafe {
        let sent = (*info).si_code <= 0;
        if theirs.sa_sigaction == libc::SIG_IGN && sent {
            return;
        }
        if matches!(theirs.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) {
            __sigaction(SIGBUS, &DEFAULT, null_mut());
            libc::raise(SIGBUS);
            return;
        }
        if theirs.sa_flags & libc::SA_RESETHAND != 0 {
            THEIRS.store((&raw const DEFAULT).cast_mut(), Ordering::Release);
        }
        libc::sigdelset(&mut theirs.sa_mask, SIGBUS);
        libc::pthread_sigmask(libc::SIG_BLOCK, &theirs.sa_mask, null_mut());
        if theirs.sa_flags & libc::SA_SIGINFO != 0 {
            let handler: extern "C" fn(c_int, *mut siginfo_t, *mut c_void) =
                std::mem::transmute(theirs.sa_sigaction);
            handler(SIGBUS, info, context);
        } else {
            let handler: extern "C" fn(c_int) = std::mem::transmute(theirs.sa_sigaction);
            handler(SIGBUS);
        }
    }
}

interpose! {
    sigaction: fn(signal: c_int, new: *const Action, old: *mut Action) -> c_int = |real| {
        let Some(previous) = theirs().filter(|_| signal == SIGBUS) else {
            return real(signal, new, old);
        };
        if let Some(new) = new.as_ref() {
            keep(*new);
        }
        if !old.is_null() {
            old.write(previous);
        }
        0
    };
    signal: fn(number: c_int, handler: sighandler_t) -> sighandler_t = |real| {
        let Some(previous) = theirs().filter(|_| number == SIGBUS) else {
            return real(number, handler);
        };
        keep(action(handler, libc::SA_RESTART));
        previous.sa_sigaction
    };
    // A fault whose signal is blocked kills the process, and progress threads often block them all.
    sigprocmask, pthread_sigmask: fn(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int =
        |real| match new.as_ref().copied() {
            Some(mut mask) if how != libc::SIG_UNBLOCK => {
                libc::sigdelset(&mut mask, SIGBUS);
                real(how, &mask, old)
            }
            _ => real(how, new, old),
        };
}
