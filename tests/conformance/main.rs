//! One suite, run on every transport. Apart from `self`, each rank is a real process.
//!
//! Rows that need the software NIC, and cases named `long_`, run only with `--include-ignored`.

mod closing;
mod failure;
mod flow;
mod harness;
mod host;
mod matching;
mod nic;
mod polling;
mod shared_memory;
mod sleeping;
mod soak;
mod transfer;
mod windows;

use std::alloc::System;

use drainline::TransportKind::{self, DcX, Rc, RcX, Ud, Xrc};
use harness::Row;
use softnic::{FaultKind::*, Link, Options, Rule};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn rows() -> Vec<Row> {
    // A read that comes after an abort is meant to find its key gone.
    let nic = |link| Options {
        link,
        max_timeout_ms: Some(20),
        allow: vec![Rule::DeregisteredRemote],
        ..Options::default()
    };
    let awkward = |link| {
        let timing = [LateWqe, LatePayload, LateCompletion, Rnr, AbortedReceive, LostDatagram];
        Options { faults: timing.map(Into::into).to_vec(), ..nic(link) }
    };
    let plain =
        Row { name: "self", transport: TransportKind::Loopback, nic: None, has_rings: true };
    if use_named_devices() {
        return vec![
            Row { name: "rc_device", transport: Rc, ..plain.clone() },
            Row { name: "ud_device", transport: Ud, ..plain },
        ];
    }
    let on_nic =
        |name, transport, options| Row { name, transport, nic: Some(options), has_rings: true };
    vec![
        plain.clone(),
        Row { name: "sm", transport: TransportKind::SharedMemory, ..plain },
        on_nic("rc_x_ib", RcX, nic(Link::InfiniBand)),
        on_nic("rc_x_roce_faults", RcX, Options { no_blueflame: true, ..awkward(Link::Roce) }),
        on_nic("dc_x_ib", DcX, nic(Link::InfiniBand)),
        on_nic("dc_x_roce_faults", DcX, awkward(Link::Roce)),
        on_nic("rc_roce_faults", Rc, awkward(Link::Roce)),
        on_nic("ud_ib", Ud, nic(Link::InfiniBand)),
        Row { has_rings: false, ..on_nic("ud_provider_roce", Ud, nic(Link::Roce)) },
        on_nic("xrc_ib", Xrc, nic(Link::InfiniBand)),
        on_nic("long_ud_roce_faults", Ud, awkward(Link::Roce)),
        Row {
            has_rings: false,
            ..on_nic("long_ud_provider_ib_faults", Ud, awkward(Link::InfiniBand))
        },
        on_nic("long_xrc_roce_faults", Xrc, awkward(Link::Roce)),
        on_nic("long_rc_ib", Rc, nic(Link::InfiniBand)),
        on_nic("long_rc_x_roce", RcX, nic(Link::Roce)),
        on_nic("long_rc_x_ib_faults", RcX, awkward(Link::InfiniBand)),
        on_nic("long_dc_x_roce", DcX, Options { no_blueflame: true, ..nic(Link::Roce) }),
        on_nic("long_dc_x_ib_faults", DcX, awkward(Link::InfiniBand)),
    ]
}

/// Deals the devices in `CONFORMANCE_DEVICES` out to the ranks, and says whether there are any.
fn use_named_devices() -> bool {
    let Ok(devices) = std::env::var("CONFORMANCE_DEVICES") else { return false };
    let part = std::env::var("CONFORMANCE_PART").unwrap_or_default();
    let rank = part.split(' ').nth(1).map_or(0, |rank| rank.parse().unwrap());
    // SAFETY: the process has only one thread so far.
    unsafe { std::env::set_var("DRAINLINE_DEVICE", devices.split(',').cycle().nth(rank).unwrap()) };
    true
}

fn main() {
    let modules = [
        transfer::cases,
        matching::cases,
        polling::cases,
        flow::cases,
        closing::cases,
        failure::cases,
        shared_memory::cases,
        host::cases,
        nic::cases,
        sleeping::cases,
        windows::cases,
        soak::cases,
    ];
    harness::main(rows(), modules.into_iter().flat_map(|cases| cases()).collect());
}
