//! An engine with two peers, one of which sends any frames at all while the worker makes any calls.
//!
//! Nothing may panic, and no allocation may be sized by the hostile peer's word. What is held stays bounded, and the
//! honest peer's messages all arrive. Once the hostile peer is gone, every operation has completed once with its
//! buffer, the close report adds up, and nothing is left.

mod wire;

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use drainline::{
    Cause, Error, OpId, Peer, Selector,
    proto::{
        Amount, Engine, Finished, Header, Landed, Landing, Limits, LinkId, OpKind, Payload, Scope,
        SendMode, Transport,
    },
};
use drainline_sim::{Load, Slice, Store, random::Choices};

use self::wire::{Name, Wire};
use crate::take;

const HOSTILE: Name = 0;
const HONEST: Name = 1;
const PAYLOAD_KINDS: [u8; 4] = [Header::WHOLE, 2, 3, 9];

const WINDOW: Amount = Amount { messages: 6, bytes: 600 };
const BUDGET: Amount = Amount { messages: 4, bytes: 1000 };
const NIC: Limits = Limits {
    frame: 100,
    eager: 400,
    window_messages: WINDOW.messages,
    window_bytes: WINDOW.bytes,
    hands_over: false,
};
const SM: Limits = Limits { hands_over: true, ..NIC };
const LENGTHS: [usize; 10] = [0, 1, 64, 65, 100, 200, 402, 403, 404, 1001];

struct Victim {
    engine: Engine<Wire>,
    store: Rc<Store>,
    hostile: Peer,
    now: Duration,
    pending: BTreeMap<OpId, OpKind>,
    /// The sends that count in the close report.
    accepted: u64,
    /// How many messages the honest peer has sent, and how many of them were received.
    honest: (u64, u64),
}

/// Frames from the hostile peer, and calls of the worker, in any order.
pub fn hostile_peer(mut input: &[u8]) {
    let store = Rc::<Store>::default();
    let mut engine = Engine::new(Wire::new(input.pick(&[&NIC, &SM])), Rc::clone(&store), BUDGET, 0);
    let hostile = engine.connect(&HOSTILE);
    let (now, pending) = Default::default();
    let mut victim = Victim { engine, store, hostile, now, pending, accepted: 0, honest: (0, 0) };
    while input.goes_on() {
        victim.act(&mut input);
        victim.collect();
    }
    victim.finish();
}

/// Mostly a number small enough to name something, and otherwise any.
fn number(input: &mut &[u8]) -> u64 {
    match input.below(8) {
        0..=4 => input.below(8) as u64,
        5 | 6 => input.pick(&LENGTHS) as u64,
        _ => !u64::from_le_bytes(take(input)),
    }
}

fn frame(input: &mut &[u8]) -> (Header, Vec<u8>) {
    let header = Header { kind: input.below(Header::KINDS.into()) as u8, word: number(input) };
    if PAYLOAD_KINDS.contains(&header.kind) {
        return (header, vec![0; input.pick(&LENGTHS)]);
    }
    let mut body = number(input).to_le_bytes().to_vec();
    body.extend([input.below(8) as u8, 0, 0, 0, input.below(5) as u8]);
    body.resize(input.pick(&[24, 24, 24, 16, 0, 25]), 0);
    (header, body)
}

impl Victim {
    fn act(&mut self, input: &mut &[u8]) {
        let (engine, hostile, now) = (&mut self.engine, self.hostile, self.now);
        let (op, kind) = match input.below(16) {
            0..=5 => {
                let (header, body) = frame(input);
                return engine.transport.inject(HOSTILE, header, body);
            }
            6 => return engine.progress(),
            7 => {
                let Some(Landed { id, buffer, envelope }) = engine.progress_directly() else {
                    return;
                };
                let (kind, buffer) = (OpKind::Receive, Some(buffer));
                return self.check(Finished { id, kind, error: None, buffer, envelope, detail: 0 });
            }
            8 => return self.pass(Duration::from_millis(input.pick(&[1, 200, 2000]))),
            9 | 10 => return self.send(input),
            11 | 12 => {
                let selector = Selector::masked(input.below(2) as u64, input.pick(&[0, 1]));
                let selector = input.pick(&[selector, selector.from_peer(hostile)]);
                return self.receive(selector, input.pick(&LENGTHS), input.one_in(3));
            }
            13 => match input.below(4) {
                0 => (engine.post_flush(Scope::Peer(hostile), now), OpKind::Flush),
                1 => (
                    engine.post_close(Scope::Peer(hostile), now, now + Duration::from_secs(1)),
                    OpKind::Close,
                ),
                2 => {
                    _ = engine.abort(hostile);
                    return;
                }
                _ => {
                    if let Some(&op) = self.pending.keys().nth(input.below(8)) {
                        engine.cancel(op);
                    }
                    return;
                }
            },
            14 if input.one_in(3) => return self.store.exhausted.set(input.one_in(2)),
            14 => return engine.transport.stalled = input.one_in(2),
            // The honest peer stays within its first window.
            _ if self.honest.0 == WINDOW.messages => return,
            _ => {
                let word = 2 * self.honest.0;
                self.honest.0 += 1;
                return engine.transport.inject(
                    HONEST,
                    Header { kind: Header::WHOLE, word },
                    Vec::new(),
                );
            }
        };
        self.pending.insert(op, kind);
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.engine.tick(self.now);
        self.engine.progress();
    }

    fn send(&mut self, input: &mut &[u8]) {
        let length = input.pick(&LENGTHS);
        let mut buffer = Load::new(&self.store, length);
        buffer.append(Slice::Real(&vec![0; length]));
        let mode = input.pick(&[SendMode::Standard, SendMode::Synchronous]);
        let op = self.engine.post_send(self.hostile, 0, buffer, mode);
        self.pending.insert(op, OpKind::Send);
        let sending = self.engine.status(self.hostile).expect("it is remembered").sending;
        self.accepted += u64::from(sending == drainline::Direction::Open);
    }

    fn receive(&mut self, selector: Selector, size: usize, lends: bool) {
        let (landing, kind) = if lends {
            (Landing::Loan { limit: size }, OpKind::Loan)
        } else {
            (Landing::Buffer(Load::new(&self.store, size)), OpKind::Receive)
        };
        self.pending.insert(self.engine.post_receive(selector, landing), kind);
    }

    fn check(&mut self, finished: Finished<Load>) {
        assert_eq!(
            self.pending.remove(&finished.id),
            Some(finished.kind),
            "an operation completed twice"
        );
        let had_buffer = matches!(finished.kind, OpKind::Send | OpKind::Receive);
        assert!(finished.buffer.is_some() || !had_buffer, "a buffer was kept");
        match (finished.kind, finished.error.as_deref()) {
            (OpKind::Send, Some(Error::Cancelled)) => self.accepted -= 1,
            (OpKind::Receive | OpKind::Loan, None) => {
                assert_eq!(
                    finished.buffer.map(|buffer| buffer.size()),
                    Some(finished.envelope.len)
                );
                if finished.envelope.source != self.hostile {
                    assert_eq!(
                        finished.envelope.tag,
                        2 * self.honest.1,
                        "the honest peer's order was upset"
                    );
                    self.honest.1 += 1;
                }
            }
            _ => {}
        }
    }

    fn collect(&mut self) {
        while let Some(finished) = self.engine.take_next() {
            self.check(finished);
        }
        let held = self.engine.held();
        // A message that has matched is held too, until its payload is in.
        let matched = self.pending.len() as u64;
        assert!(held.messages <= BUDGET.messages + 4 * WINDOW.messages + matched, "{held:?}");
        assert!(held.bytes <= BUDGET.bytes + 2 * WINDOW.bytes, "{held:?}");
        assert!(
            self.store.largest() <= LENGTHS[LENGTHS.len() - 1],
            "{} bytes were allocated",
            self.store.largest()
        );
    }

    fn finish(mut self) {
        self.engine.transport.stalled = false;
        self.receive(Selector::ANY.from_peer(self.hostile), 0, false);
        self.engine.progress();
        if !self.engine.transport.is_released(HOSTILE) {
            self.engine.transport.sever(LinkId(HOSTILE), Cause::Died);
        }
        loop {
            self.pass(Duration::from_millis(1));
            while self.engine.probe(Selector::ANY) != Ok(None) {
                self.receive(Selector::ANY, 100, false);
            }
            self.collect();
            if self.engine.transport.is_idle() {
                break;
            }
        }
        self.pass(Duration::from_millis(1));
        self.collect();
        for (op, kind) in self.pending.clone() {
            let is_wildcard =
                matches!(kind, OpKind::Receive | OpKind::Loan) && self.engine.cancel(op);
            assert!(is_wildcard, "a {kind:?} outlived its peer");
        }
        self.collect();

        let report = match self.engine.abort(self.hostile) {
            Ok(report) | Err(Error::Undelivered { report, .. }) => report,
            Err(error) => panic!("{error}"),
        };
        assert_eq!(
            report.delivered + report.undelivered + report.unknown,
            self.accepted,
            "{report}"
        );
        assert_eq!(self.honest.0, self.honest.1, "a message of the honest peer's was lost");
        assert_eq!(
            (
                self.engine.outstanding(),
                self.engine.held(),
                self.store.live() - self.engine.spare_stashes()
            ),
            (0, Amount::default(), 0)
        );
        assert!(self.engine.transport.is_released(HOSTILE), "the link was never released");
    }
}
