//! A transport that hands over whatever it is given, and checks that the engine keeps its side of the contract.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use drainline::proto::{
    Cause, Exposure, Flow, Header, Landed, Limits, LinkId, Payload, PeerIndex, Piece, Pull, PullId,
    Receipt, Remote, Sink, Transport, Urgency, Violation,
};
use drainline_sim::{Load, Slice};

/// A worker's address, which is also the number of the one link to it.
pub type Name = u32;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unused,
    /// The peer has opened it, and the engine has yet to hear.
    Calling,
    Up,
    Ending(Cause),
    Down,
    Released,
}

#[derive(Default)]
struct Link {
    state: State,
    peer: Option<PeerIndex>,
    frames: VecDeque<(Header, Vec<u8>)>,
    pulls: Vec<(PullId, Load, usize)>,
    ended: u64,
}

pub struct Wire {
    links: [Link; 2],
    limits: &'static Limits,
    /// Each exposure's link, by token.
    exposures: BTreeMap<u32, LinkId>,
    issued: u32,
    /// Links take no frames, confirm none and finish no pulls.
    pub stalled: bool,
}

impl Wire {
    pub fn new(limits: &'static Limits) -> Self {
        Self {
            links: Default::default(),
            limits,
            exposures: BTreeMap::new(),
            issued: 0,
            stalled: false,
        }
    }

    /// A frame is on its way from `name`.
    pub fn inject(&mut self, name: Name, header: Header, body: Vec<u8>) {
        let link = &mut self.links[name as usize];
        if link.state == State::Unused {
            link.state = State::Calling;
        }
        if matches!(link.state, State::Calling | State::Up) {
            link.frames.push_back((header, body));
        }
    }

    pub fn is_idle(&self) -> bool {
        self.links.iter().all(|link| link.frames.is_empty() && link.pulls.is_empty())
    }

    pub fn is_released(&self, name: Name) -> bool {
        self.links[name as usize].state == State::Released
    }

    fn link(&mut self, LinkId(name): LinkId) -> &mut Link {
        let link = &mut self.links[name as usize];
        assert!(
            !matches!(link.state, State::Unused | State::Released),
            "a link was used outside its life"
        );
        link
    }

    fn issue(&mut self, link: LinkId, durable: bool) -> Exposure {
        self.issued += 1;
        self.exposures.insert(self.issued, link);
        Exposure { remote: Remote { address: 0, key: self.issued, durable }, token: self.issued }
    }
}

fn fill(buffer: &mut Load, length: usize) {
    assert!(
        length > 0 && length <= buffer.capacity() && buffer.size() == 0,
        "a pull does not fit its buffer"
    );
    buffer.append(Slice::Real(&vec![0; length]));
}

impl Transport for Wire {
    type Address = Name;
    type Buffer = Load;

    fn open(&mut self, &name: &Name, peer: PeerIndex) -> Result<LinkId, Cause> {
        let link = &mut self.links[name as usize];
        if matches!(link.state, State::Unused | State::Calling) {
            (link.state, link.peer) = (State::Up, Some(peer));
        }
        let is_open = link.peer == Some(peer) && link.state != State::Released;
        is_open.then_some(LinkId(name)).ok_or(Cause::Absent)
    }

    fn limits(&self, _: LinkId) -> &'static Limits {
        self.limits
    }

    fn is_connecting(&self, _: LinkId) -> bool {
        false
    }

    fn push(&mut self, link: LinkId, header: Header, body: Slice<'_>, _: Urgency) -> bool {
        let fits = !self.stalled && body.size() <= self.limits.frame;
        let link = self.link(link);
        let pushed = fits && link.state == State::Up;
        link.ended += u64::from(pushed && header.ends_message());
        pushed
    }

    fn poll(&mut self, sink: &mut impl Sink<Name, Load>) {
        for (name, link) in (0..).zip(&mut self.links) {
            if link.state == State::Calling {
                (link.state, link.peer) =
                    (State::Up, sink.accepted(LinkId(name), &name, self.limits));
            }
            let Some(peer) = link.peer else { continue };
            while let Some((header, body)) = link.frames.front() {
                let flow = sink.frame(peer, *header, Slice::Real(body));
                assert!(flow != Flow::Later || self.limits.hands_over, "this link cannot wait");
                link.frames.pop_front_if(|_| flow != Flow::Later);
                if flow != Flow::Continue {
                    break;
                }
            }
            if let State::Ending(cause) = link.state {
                link.pulls
                    .drain(..)
                    .for_each(|(id, buffer, _)| sink.pulled(id, buffer, Err(cause)));
                link.state = State::Down;
                sink.down(
                    peer,
                    LinkId(name),
                    cause,
                    Receipt { arrived: link.ended / 2, rest_unknown: true },
                );
            }
            for (id, mut buffer, length) in link.pulls.extract_if(.., |_| !self.stalled) {
                fill(&mut buffer, length);
                sink.pulled(id, buffer, Ok(()));
            }
        }
    }

    fn poll_directly(&mut self, sink: &mut impl Sink<Name, Load>) -> Option<Landed<Load>> {
        for link in &mut self.links {
            if let (Some(peer), Some((Header { kind: Header::WHOLE, word }, body))) =
                (link.peer, link.frames.front())
            {
                let outcome = sink.whole_directly(peer, *word, Slice::Real(body));
                link.frames.pop_front_if(|_| !matches!(outcome, Err(Flow::Later)));
                if outcome.is_ok() {
                    return outcome.ok();
                }
            }
        }
        self.poll(sink);
        None
    }

    fn tick(&mut self, _: Duration, _: &mut impl Sink<Name, Load>) {}

    fn confirm(&mut self, link: LinkId, _: bool) -> u64 {
        self.link(link).ended >> u32::from(self.stalled)
    }

    fn probe(&mut self, link: LinkId) {
        self.link(link);
    }

    fn prefers_pull(&self, _: LinkId, _: &Load) -> bool {
        false
    }

    /// What kind of memory a buffer stands for follows from its length.
    fn expose(&mut self, link: LinkId, buffer: &Load) -> Option<Exposure> {
        let kind = buffer.size() % 3;
        (kind != 0).then(|| self.issue(link, kind == 1 && self.limits.hands_over))
    }

    fn hand_over(&mut self, link: LinkId, buffer: &mut Load) -> Option<Exposure> {
        (self.limits.hands_over && buffer.size() < 1000).then(|| self.issue(link, true))
    }

    fn retract(&mut self, link: LinkId, exposure: Exposure, _: &mut Load) {
        assert_eq!(
            self.exposures.get(&exposure.token),
            Some(&link),
            "an ended exposure was retracted"
        );
    }

    fn unexpose(&mut self, link: LinkId, exposure: Exposure) {
        assert_eq!(
            self.exposures.remove(&exposure.token),
            Some(link),
            "an exposure was ended twice"
        );
    }

    /// The peer's key decides how it goes.
    fn pull(
        &mut self,
        link: LinkId,
        remote: Remote,
        length: usize,
        mut buffer: Load,
        id: PullId,
    ) -> Pull<Load> {
        let link = self.link(link);
        match remote.key % 5 {
            0 if link.state == State::Up => {
                link.pulls.push((id, buffer, length));
                Pull::Started
            }
            1 => {
                fill(&mut buffer, length);
                Pull::Ended(buffer, Ok(()))
            }
            2 => Pull::Unable(buffer),
            3 => Pull::Ended(buffer, Err(Cause::Protocol(Violation::OutOfBounds))),
            _ => Pull::Ended(buffer, Err(Cause::Died)),
        }
    }

    fn lend(&mut self, _: LinkId, _: Remote, _: usize, _: u64) -> Option<Load> {
        None
    }

    fn sever(&mut self, link: LinkId, cause: Cause) {
        let link = self.link(link);
        if link.state == State::Up {
            link.state = State::Ending(cause);
            link.frames.clear();
        }
    }

    fn release(&mut self, link: LinkId) {
        assert!(self.link(link).state == State::Down, "a link was released before it was down");
        self.link(link).state = State::Released;
        self.exposures.retain(|_, holder| *holder != link);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use drainline::{
        Direction, Error, Selector,
        proto::{Engine, Landing},
    };

    use super::*;
    use crate::hostile::{BUDGET, SM};

    #[test]
    fn a_message_by_another_link_does_not_revive_a_peer_that_is_down() {
        let message = || (Header { kind: Header::WHOLE, word: 0 }, Vec::new());
        let mut engine = Engine::new(Wire::new(&SM), Rc::default(), BUDGET, 0);
        let peer = engine.connect(&0);
        engine.transport.inject(0, message().0, message().1);
        engine.progress();
        engine.transport.sever(LinkId(0), Cause::Died);
        engine.progress();

        let [down, other] = &mut engine.transport.links;
        (other.state, other.peer, other.frames) = (State::Up, down.peer, [message()].into());
        engine.progress();
        assert_eq!(engine.status(peer).unwrap().receiving, Direction::Ended(Cause::Died));
        let [.., last] = [(); 3].map(|()| {
            engine.post_receive(Selector::ANY.from_peer(peer), Landing::Loan { limit: 0 })
        });
        let error = engine.take(last).and_then(|finished| finished.error);
        assert_eq!(error.as_deref(), Some(&Error::PeerFailed { peer, cause: Cause::Died }));
    }
}
