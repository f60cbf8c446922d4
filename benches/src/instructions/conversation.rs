//! The program that callgrind runs. Each step is a function of its own, which is how its cost is found.

use std::{hint::black_box, path::Path};

use anyhow::{Context, Result};
use drainline::{Buffer, TransportKind};
use drainline_cli::{
    contestant::{Contestant, Native, Port, Spin, Ucp, Wanted},
    job::{Buffers, Duty, Job, Payload, Test},
    pattern::Checker,
};

pub const WARMUP: u32 = 2048;
pub const MESSAGES: u32 = 8192;

/// The traffic that is counted.
#[derive(Clone, Copy, clap::Args)]
pub struct Traffic {
    /// The length of each message, which must go in one frame
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(..=4000))]
    size: u16,
    /// Have the two ends take turns to send
    #[arg(long)]
    conversation: bool,
    /// Have drainline collect each receive with `test`, and not with `poll`
    #[arg(long)]
    by_name: bool,
}

impl Traffic {
    /// The arguments that give it.
    pub fn arguments(self) -> impl Iterator<Item = String> {
        let flags = [(self.conversation, "--conversation"), (self.by_name, "--by-name")];
        let given = flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag.into());
        given.chain([format!("--size={}", self.size)])
    }
}

/// Defines functions that only call their argument. Each has its own mark, so that no two are merged.
macro_rules! steps {
    ($($name:ident $mark:literal),*) => {$(
        #[inline(never)]
        fn $name<R>(step: impl FnOnce() -> R) -> R {
            black_box::<u8>($mark);
            step()
        }
    )*};
}

steps!(begin_counting 0, send 1, post_receive 2, receiver_poll 3, sender_poll 4, empty_poll 5);

/// drainline's calls are inlined into their caller. These copies stand apart, as a libucp's functions do.
mod api {
    use drainline::{Buffer, Completion, Error, Op, Peer, Received, Worker};

    #[inline(never)]
    pub fn try_send(
        worker: &mut Worker,
        peer: Peer,
        tag: u64,
        payload: &[u8],
    ) -> Result<(), Error> {
        worker.try_send(peer, tag, payload)
    }

    #[inline(never)]
    pub fn post_recv(worker: &mut Worker, tag: u64, buffer: Buffer) -> Op<Received> {
        worker.post_recv(tag, buffer)
    }

    #[inline(never)]
    pub fn poll(worker: &mut Worker) -> Option<Completion> {
        worker.poll()
    }

    #[inline(never)]
    pub fn test(worker: &mut Worker, op: Op<Received>) -> Option<Received> {
        worker.test(op)
    }
}

/// Calls `message` for each message, with a function that lets the adapter work, and then leaves the counting on.
fn converse(mut message: impl FnMut(extern "C" fn()) -> Result<()>) -> Result<()> {
    let program = libloading::os::unix::Library::this();
    // SAFETY: the software NIC's preloaded library defines the function so.
    let step = *unsafe { program.get::<extern "C" fn()>(b"softnic_step") }?;
    (0..WARMUP).try_for_each(|_| message(step))?;
    begin_counting(|| ());
    (0..MESSAGES).try_for_each(|_| {
        crate::clock::step();
        message(step)
    })
}

/// Nothing is closed: a close would wait for the other end, which is this same thread.
fn leave() -> ! {
    std::process::exit(0)
}

pub fn of_drainline(transport: TransportKind, traffic: Traffic) -> Result<()> {
    let settings = Native::settings(Some(transport), None);
    let (mut one, mut other) = (settings.build()?, settings.build()?);
    let peers = [one.connect(&other.address())?, other.connect(&one.address())?];
    let mut ends = [(&mut one, peers[0]), (&mut other, peers[1])];
    let payload = vec![1; traffic.size.into()];
    let mut spare = Buffer::from(payload.clone());
    converse(|step| {
        let (tag, payload) = black_box((1, &payload[..]));
        let [(from, peer), (into, _)] = &mut ends;
        let op = post_receive(|| black_box(api::post_recv(into, tag, std::mem::take(&mut spare))));
        send(|| api::try_send(from, *peer, tag, payload))?;
        let received = loop {
            step();
            let received = receiver_poll(|| match traffic.by_name {
                true => api::test(into, op).map(Some),
                false => api::poll(into).map(|completion| completion.into_received()),
            });
            sender_poll(|| api::poll(from));
            if let Some(received) = received {
                break received.context("something completed that was never posted")?;
            }
        };
        received.result()?;
        spare = received.buffer;
        ends.rotate_left(traffic.conversation.into());
        Ok(())
    })?;
    (0..MESSAGES).for_each(|_| drop(empty_poll(|| api::poll(&mut one))));
    leave()
}

pub fn of_libucp(library: &Path, transport: TransportKind, traffic: Traffic) -> Result<()> {
    // SAFETY: this is the only thread.
    let mut one = unsafe { Ucp::open(library, transport, None, Duty::Poll, Spin::PINNED) }?;
    let mut other = one.sibling()?;
    let to_other = one.connect(&other.address()?)?;
    let to_one = if traffic.conversation { other.connect(&one.address()?)? } else { to_other };
    let job = Job::new(Test::Stream, traffic.size.into(), 0, Payload::Resent, Buffers::Caller);
    let mut checker = Checker::new(job.payload, job.size);
    let (mut one, mut other) = (one.port(&job, job.window)?, other.port(&job, job.window)?);
    let (one_slot, other_slot) = (Some(one.slot()?), Some(other.slot()?));
    let mut ends = [(&mut one, to_other, one_slot), (&mut other, to_one, other_slot)];
    converse(|step| {
        let [(from, peer, _), (into, _, spare)] = &mut ends;
        post_receive(|| spare.take().map(|slot| into.post(Wanted::exactly(1), slot)))
            .transpose()?;
        send(|| from.try_send(*peer, 1, |_| ()))?;
        while spare.is_none() {
            step();
            *spare = receiver_poll(|| {
                into.worker().progress();
                into.poll(&mut checker)
            })?;
            sender_poll(|| from.poll(&mut checker))?;
        }
        ends.rotate_left(traffic.conversation.into());
        Ok(())
    })?;
    (0..MESSAGES).for_each(|_| empty_poll(|| one.worker().progress()));
    leave()
}
