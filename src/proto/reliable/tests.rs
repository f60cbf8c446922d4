//! Two channels on a virtual clock, joined by a network that misbehaves.

use std::time::Duration;

use super::*;

/// Long enough that packets are kept in both ways.
const MTU: usize = 104;
const LONGEST_FRAME: usize = 300;
const PATIENCE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(1);

struct End {
    channel: Channel,
    spares: Spares,
    /// What it has sent, and the network has yet to deal with.
    flying: Vec<Vec<u8>>,
    received: Vec<(u64, Vec<u8>)>,
}

/// Their numbers wrap within the first hundred pieces.
fn pair() -> [End; 2] {
    let tokens = Tokens { ours: (1 << 32) - 70, theirs: (3 << 31) - 50 };
    [tokens, tokens.reversed()].map(|tokens| {
        let terms = Terms { tokens, mtu: MTU, longest_frame: LONGEST_FRAME, patience: PATIENCE };
        let (channel, spares) = (Channel::new(terms), Spares::new(MTU, 4));
        End { channel, spares, flying: vec![], received: vec![] }
    })
}

fn body(word: u64) -> Vec<u8> {
    (0..word * 37 % (LONGEST_FRAME as u64 + 1)).map(|at| (at + word) as u8).collect()
}

impl End {
    fn push(&mut self, word: u64, body: &[u8]) -> bool {
        let room = self.channel.has_room(body.len(), Urgency::Data);
        if room {
            let frame = (Header { kind: Header::WHOLE, word }, body.len());
            let fill =
                |start: usize, out: &mut [u8]| out.copy_from_slice(&body[start..][..out.len()]);
            self.channel.push(frame, fill, &mut self.spares, into(&mut self.flying));
        }
        room
    }

    fn take(&mut self, datagram: &[u8]) -> Result<(), Violation> {
        assert!(self.channel.is_named_by(datagram));
        let mut deliver =
            |header: Header, body: &[u8]| self.received.push((header.word, body.into()));
        match self
            .channel
            .take_quickly(datagram, |channel, news| channel.hear_with_whole(news, &mut self.spares))
        {
            Some((word, body)) => deliver(Header { kind: Header::WHOLE, word }, body),
            None => self.channel.handle_datagram(datagram, &mut self.spares, deliver)?,
        }
        self.channel.transmit(into(&mut self.flying));
        Ok(())
    }

    fn take_all_from(&mut self, other: &mut Self) {
        other.flying.drain(..).for_each(|datagram| self.take(&datagram).unwrap());
    }

    fn tick(&mut self, now: Duration) -> bool {
        let lives = self.channel.handle_time(now, &mut self.spares);
        self.channel.transmit(into(&mut self.flying));
        lives
    }

    /// Ticks whenever it wants, until `end`. Returns when it gave up, if it did.
    fn tick_alone(&mut self, mut now: Duration, end: Duration, probes: bool) -> Option<Duration> {
        while now < end {
            if probes {
                self.channel.probe();
            }
            if !self.tick(now) {
                return Some(now);
            }
            now = self.channel.wake_at()?;
        }
        None
    }
}

fn into(flying: &mut Vec<Vec<u8>>) -> impl FnMut(&[u8]) -> bool {
    |datagram| {
        assert!(datagram.len() <= MTU);
        flying.push(datagram.into());
        true
    }
}

#[test]
fn every_frame_arrives_once_and_in_order_under_loss_repeats_and_reordering() {
    const FRAMES: u64 = 150;
    for seed in 0..60 {
        let (mut random, mut ends, mut pushed) = (fastrand::Rng::with_seed(seed), pair(), [0; 2]);
        let [lost, repeated, late] = [(); 3].map(|()| random.u32(..4) * 10);
        let settled = (0..200_000).any(|step| {
            let from = random.usize(..2);
            while pushed[from] < FRAMES && ends[from].push(pushed[from], &body(pushed[from])) {
                pushed[from] += 1;
            }
            for datagram in std::mem::take(&mut ends[from].flying) {
                let is_late = random.u32(..100) < late;
                if is_late || random.u32(..100) < repeated {
                    ends[from].flying.push(datagram.clone());
                }
                if !is_late && random.u32(..100) >= lost {
                    ends[1 - from].take(&datagram).unwrap();
                }
            }
            assert!(ends[from].tick(step * TICK));
            assert!(ends[from].channel.arrived() <= ends[1 - from].received.len() as u64);
            ends.iter().all(|end| end.channel.arrived() == FRAMES && end.channel.is_idle())
        });
        let expected: Vec<_> = (0..FRAMES).map(|word| (word, body(word))).collect();
        assert!(settled && ends.iter().all(|end| end.received == expected), "seed {seed}");
    }
}

#[test]
fn only_the_lost_piece_is_sent_again_and_no_timer_is_waited_for() {
    let [mut a, mut b] = pair();
    (0..10).for_each(|word| assert!(a.push(word, &[])));
    a.flying.remove(3);
    b.take_all_from(&mut a);
    a.take_all_from(&mut b);
    b.take_all_from(&mut a);
    assert_eq!((b.received.len(), a.channel.resent()), (10, 1));
}

#[test]
fn a_slow_peer_is_asked_ever_less_often_and_is_sent_nothing_twice() {
    let [mut a, mut b] = pair();
    (0..10).for_each(|word| assert!(a.push(word, &[])));
    assert_eq!(a.tick_alone(Duration::ZERO, 2 * PATIENCE, false), None, "nothing waits on it");
    assert!((10 + 45..10 + 75).contains(&a.flying.len()), "{}", a.flying.len());
    b.take_all_from(&mut a);
    a.take_all_from(&mut b);
    assert_eq!((a.channel.arrived(), a.channel.resent(), a.channel.wake_at()), (10, 0, None));
}

#[test]
fn a_peer_that_is_waited_on_has_its_patience_and_our_own_absence_is_not_held_against_it() {
    let [mut a, mut b] = pair();
    a.channel.probe();
    assert!(a.tick(Duration::ZERO) && a.tick(10 * PATIENCE));
    b.take_all_from(&mut a);
    a.take_all_from(&mut b);
    assert!(a.channel.is_idle());

    assert_eq!(a.tick_alone(10 * PATIENCE, 20 * PATIENCE, true), Some(11 * PATIENCE));
}

#[test]
fn a_wait_that_was_given_up_does_not_end_the_channel() {
    let [mut a, _] = pair();
    a.channel.probe();
    assert_eq!(a.tick_alone(Duration::ZERO, 2 * PATIENCE, false), None);
    assert!(a.channel.is_idle());
}

#[test]
fn a_closing_end_repeats_its_acknowledgement_until_it_is_heard_but_not_for_ever() {
    for is_heard in [true, false] {
        let [mut a, mut b] = pair();
        assert!(a.push(0, &[]));
        b.take_all_from(&mut a);
        assert!(b.channel.is_answering());
        b.tick_alone(
            Duration::ZERO,
            if is_heard { 4 * TICK } else { Duration::from_secs(1) },
            false,
        );
        if is_heard {
            assert!(b.channel.is_answering());
            a.take(b.flying.last().unwrap()).unwrap();
            b.take_all_from(&mut a);
        }
        assert!(!b.channel.is_answering() && b.channel.is_idle());
        assert_eq!(a.channel.arrived(), u64::from(is_heard));
    }
}

#[test]
fn data_leaves_room_for_control_frames_and_a_loss_slows_it() {
    let [mut a, mut b] = pair();
    let fill = |end: &mut End| (0..).take_while(|&word| end.push(word, &[])).count();
    let before = fill(&mut a);
    assert!(a.channel.has_room(0, Urgency::Control));
    a.flying.remove(0);
    for _ in 0..2 {
        b.take_all_from(&mut a);
        a.take_all_from(&mut b);
    }
    assert_eq!((b.received.len(), fill(&mut a)), (before, before / 2 + 1));
}

#[test]
fn what_no_honest_peer_would_send_is_refused() {
    let [a, b] = pair().map(|end| end.channel.terms.tokens.ours);
    let piece = |ahead: u32| {
        let header = Header { kind: Header::WHOLE, word: 0 };
        Content::Piece(Piece {
            number: (a as u32).wrapping_add(ahead),
            header,
            last: false,
            body: &[0; 38],
        })
    };
    let refusal = |acknowledged: u32, contents: &[Content]| {
        let [_, mut end] = pair();
        contents.iter().find_map(|&content| {
            let (expected, mut bytes) = (b as u32 + acknowledged, [0; MTU]);
            let len = Packet { token: b, expected, urgent: false, content }.emit(&mut bytes);
            end.take(&bytes[..len]).err()
        })
    };
    let report = |early, echo| Content::Report(Report { early, echo, ..Report::default() });
    assert_eq!(refusal(0, &[piece(63), report(0, 0)]), None);
    for (acknowledged, content) in
        [(1, piece(0)), (0, piece(64)), (0, report(2, 0)), (0, report(0, 1))]
    {
        assert_eq!(refusal(acknowledged, &[content]), Some(Violation::OutOfTurn), "{content:?}");
    }
    assert_eq!(refusal(0, &(0..8).map(piece).collect::<Vec<_>>()), Some(Violation::BadFrame));
}
