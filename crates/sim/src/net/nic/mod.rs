//! A transport like `rc_x`, `dc_x` or `ud`: the driver's side here, the adapters in `hardware`, and the ways
//! of reaching a peer in `connect`, `dc` and `ud`.
//!
//! Requests run in order, some time after they are posted, and need nothing of the peer's program while its
//! adapter has room. Only an acknowledgement proves arrival, and a dead peer is silent.

mod connect;
mod dc;
mod ending;
mod hardware;
mod proof;
mod ud;

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    rc::Rc,
    time::Duration,
};

use drainline::proto::{
    Cause, Flow, Header, LinkId, PeerIndex, PullId, Remote, Sink, Urgency,
    dci::{Numbering, Scheduler},
    handshake::Tokens,
    notices::{Notices, Proof},
    reliable::{Channel, Spares},
};
use slab::Slab;

use self::connect::{Attempt, Datagram};
use super::{
    Frame, NIC,
    world::{Queue, World},
};
use crate::{Nic, Rank, Settings, payload::Load};

const NO_LINK: u32 = u32::MAX;
/// The places of a send queue that data leaves for control frames.
const RESERVE: usize = 2;

pub(super) struct Read {
    pub remote: Remote,
    pub length: usize,
    pub buffer: Load,
    pub id: PullId,
}

enum Request {
    /// With its number, on DC.
    Send(Frame, u32),
    Read(Box<Read>),
    /// An empty write, which only the peer's adapter sees.
    Probe,
    /// A read of a DC peer's board, behind the first `covered` frames that end a message.
    Board {
        covered: u64,
        read: Option<Rc<Notices>>,
    },
}

enum State {
    Connecting(Box<Attempt>),
    Up,
    /// It is down as soon as its requests have completed.
    Ending(Box<Cause>),
    Down,
}

struct Link {
    to: Rank,
    /// `None` until the protocol knows of the link.
    peer: Option<PeerIndex>,
    tokens: Tokens,
    /// The number of the other end, once `tokens` has its token.
    far: u32,
    state: State,
    /// The requests that the adapter has yet to run.
    queue: VecDeque<Request>,
    /// The adapter is at work on `queue`, or waiting to try again.
    running: bool,
    /// Its queue is in the error state, and neither runs requests nor answers any.
    broken: bool,
    severed: bool,
    /// The requests whose completion has not been read.
    outstanding: u32,
    /// On DC: its initiator, its count of frames, and whether the first has been posted.
    seat: Option<u8>,
    numbering: Numbering,
    introduced: bool,
    proof: Proof,
    /// How many frames that end a message were posted, and how many acknowledged.
    pushed: u64,
    arrived: u64,
    /// How many of the outstanding requests are answers.
    answers: u32,
    /// On UD, its channel, which takes the place of its queue.
    end: Option<Box<ud::End>>,
}

struct Completion {
    visible: Duration,
    queue: Queue,
    news: News,
}

enum News {
    Ended(Request, Result<(), Cause>),
    /// A DC link's peer was not ready, or said nothing at all.
    HeldUp {
        silent: bool,
    },
}

struct Arrival {
    from: Rank,
    /// The sender's.
    token: u64,
    /// The receiver's link on a connection, and the frame's number on DC.
    number: u32,
    frame: Frame,
}

struct Adapter {
    links: Slab<Link>,
    /// For each rank, the link to it that has not gone down.
    current: Vec<u32>,
    tokens_issued: u64,
    /// The shared receive queue.
    arrivals: VecDeque<Arrival>,
    /// The queues that found no room in `arrivals`.
    held_off: VecDeque<Queue>,
    completions: VecDeque<Completion>,
    ending: Vec<u32>,
    inbox: VecDeque<(Duration, Datagram)>,
    /// On UD, the receive queue: when each packet can be read, its link, and its bytes.
    packets: VecDeque<(Duration, u32, Box<[u8]>)>,
    /// When each connecting or UD link next has something to do.
    timers: BinaryHeap<Reverse<(Duration, Queue)>>,
    /// How many links the protocol has opened that are still connecting.
    calling: usize,
    scheduler: Scheduler,
    /// The peers whose DC links have ended here, with their tokens.
    ended: Vec<(Rank, u64)>,
    board: Rc<Notices>,
}

impl Adapter {
    fn new(settings: &Settings) -> Self {
        Self {
            links: Slab::new(),
            current: vec![NO_LINK; settings.ranks as usize],
            tokens_issued: 0,
            arrivals: VecDeque::new(),
            held_off: VecDeque::new(),
            completions: VecDeque::new(),
            ending: Vec::new(),
            inbox: VecDeque::new(),
            packets: VecDeque::new(),
            timers: BinaryHeap::new(),
            calling: 0,
            scheduler: Scheduler::new(settings.initiators),
            ended: Vec::new(),
            board: Rc::default(),
        }
    }
}

/// What crossed the network between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Ends of links that came up.
    pub link_ends: u64,
    /// Datagrams sent.
    pub datagrams: u64,
    /// Datagrams that found an inbox full.
    pub overflowed: u64,
    /// Times that a frame found its receiver not ready.
    pub not_ready: u64,
    /// Pieces that a UD link sent again.
    pub resent: u64,
}

pub(crate) struct Nics {
    adapters: Vec<Adapter>,
    late: Slab<(Rank, Datagram)>,
    spares: Spares,
    pub traffic: Traffic,
}

impl Nics {
    pub fn new(settings: &Settings) -> Self {
        let adapters = (0..settings.ranks).map(|_| Adapter::new(settings)).collect();
        Self {
            adapters,
            late: Slab::new(),
            spares: Spares::new(ud::mtu(settings), 64),
            traffic: Traffic::default(),
        }
    }

    fn adapter(&mut self, rank: Rank) -> &mut Adapter {
        &mut self.adapters[rank as usize]
    }

    fn link(&mut self, rank: Rank, id: u32) -> &mut Link {
        &mut self.adapter(rank).links[id as usize]
    }

    /// The link that `queue` names, unless it has been released.
    fn named(&mut self, queue: Queue) -> Option<&mut Link> {
        let link = self.adapter(queue.rank).links.get_mut(queue.link as usize);
        link.filter(|link| link.tokens.ours == queue.token)
    }

    fn queue(&mut self, rank: Rank, id: u32) -> Queue {
        Queue { rank, link: id, token: self.link(rank, id).tokens.ours }
    }

    fn current(&mut self, rank: Rank, to: Rank) -> Option<u32> {
        Some(self.adapter(rank).current[to as usize]).filter(|&id| id != NO_LINK)
    }

    fn add_link(&mut self, rank: Rank, to: Rank, state: State) -> u32 {
        let adapter = self.adapter(rank);
        adapter.tokens_issued += 1;
        let id = adapter.links.insert(Link {
            to,
            peer: None,
            tokens: Tokens { ours: u64::from(rank) << 32 | adapter.tokens_issued, theirs: 0 },
            far: NO_LINK,
            state,
            queue: VecDeque::new(),
            running: false,
            broken: false,
            severed: false,
            outstanding: 0,
            seat: None,
            numbering: Numbering::default(),
            introduced: false,
            proof: Proof::default(),
            pushed: 0,
            arrived: 0,
            answers: 0,
            end: None,
        }) as u32;
        adapter.current[to as usize] = id;
        id
    }

    pub fn far_rank(&self, rank: Rank, id: u32) -> Rank {
        self.adapters[rank as usize].links[id as usize].to
    }

    pub fn is_connecting(&self, rank: Rank, id: u32) -> bool {
        matches!(self.adapters[rank as usize].links[id as usize].state, State::Connecting(_))
    }

    /// Whether a link of `rank` is waiting for an answer or for a seat.
    pub fn is_calling(&self, rank: Rank) -> bool {
        let adapter = &self.adapters[rank as usize];
        adapter.calling > 0 || adapter.scheduler.is_contended()
    }

    /// The link to `to`, which is begun if there is none.
    pub fn open(&mut self, world: &mut World, rank: Rank, to: Rank, peer: PeerIndex) -> u32 {
        if world.settings.nic != Nic::Dc {
            return self.call(world, rank, to, peer);
        }
        let id = self.current(rank, to).unwrap_or_else(|| self.add_link(rank, to, State::Up));
        self.link(rank, id).peer = Some(peer);
        id
    }

    /// A connection repeats a frame by itself, and the other links do not.
    pub fn is_answering(&mut self, world: &mut World, rank: Rank, id: u32) -> bool {
        world.settings.nic == Nic::Dc && self.link(rank, id).answers > 0
            || self.nudge(world, rank, id, Channel::is_answering)
    }

    pub fn confirm(&mut self, world: &mut World, rank: Rank, id: u32) -> u64 {
        self.nudge(world, rank, id, Channel::hurry);
        let link = self.link(rank, id);
        let delivered = link.delivered(world.settings.nic);
        if world.settings.nic == Nic::Dc && link.proof.needs_read_for(link.pushed) {
            self.prove(world, rank, id);
        }
        delivered
    }

    pub fn push(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        frame: Frame,
        urgency: Urgency,
    ) -> bool {
        if world.settings.nic == Nic::Ud {
            return !world.refuses(rank) && self.push_by_ud(world, rank, id, frame, urgency);
        }
        let link = self.link(rank, id);
        let room = world.settings.send_queue + if urgency == Urgency::Data { 0 } else { RESERVE };
        let taken = matches!(link.state, State::Up)
            && (link.outstanding as usize) < room
            && !world.refuses(rank)
            && (world.settings.nic == Nic::Rc || self.take_seat(world, rank, id));
        if taken {
            self.post_frame(world, rank, id, frame);
        }
        taken
    }

    pub fn probe(&mut self, world: &mut World, rank: Rank, id: u32) {
        if let Link { state: State::Up, outstanding: 0, .. } = self.link(rank, id) {
            match world.settings.nic {
                Nic::Rc => self.post(world, rank, id, Request::Probe),
                Nic::Dc => self.prove(world, rank, id),
                Nic::Ud => self.nudge(world, rank, id, Channel::probe),
            }
        }
    }

    /// Starts a read, or gives it back if the link has ended.
    pub(super) fn pull(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        read: Read,
    ) -> Option<Read> {
        if !matches!(self.link(rank, id).state, State::Up) {
            return Some(read);
        }
        self.post_in_turn(world, rank, id, Request::Read(Box::new(read)));
        None
    }

    fn post_frame(&mut self, world: &mut World, rank: Rank, id: u32, frame: Frame) {
        let Link { numbering, answers, pushed, .. } = self.link(rank, id);
        *pushed += u64::from(frame.header.ends_message());
        *answers += u32::from(frame.header.is_answer());
        let request = Request::Send(frame, numbering.next());
        numbering.handle_sent();
        self.post(world, rank, id, request);
    }

    /// Posts a request that, on DC, may have to wait for a seat.
    fn post_in_turn(&mut self, world: &mut World, rank: Rank, id: u32, request: Request) {
        if world.settings.nic == Nic::Dc {
            self.take_seat(world, rank, id);
        }
        self.post(world, rank, id, request);
    }

    pub fn poll(&mut self, world: &mut World, rank: Rank, sink: &mut impl Sink<Rank, Load>) {
        self.read_completions(world, rank, sink);
        for _ in 0..world.random.usize(1..=32) {
            if self.read_frame(world, rank, sink) != Some(Flow::Continue) {
                break;
            }
        }
        // A queue that was let in may have failed without using its place.
        if self.adapter(rank).arrivals.is_empty() {
            self.admit_held_off(world, rank);
        }
        self.report_ends(world, rank, sink);
        self.pass_seats_on(world, rank);
    }

    fn read_completions(
        &mut self,
        world: &mut World,
        rank: Rank,
        sink: &mut impl Sink<Rank, Load>,
    ) {
        while let Some(completion) =
            self.adapter(rank).completions.pop_front_if(|next| next.visible <= world.now)
        {
            self.act_on(world, completion, sink);
        }
        if let Some(next) = self.adapter(rank).completions.front() {
            world.wake(rank, next.visible);
        }
    }

    fn act_on(
        &mut self,
        world: &mut World,
        completion: Completion,
        sink: &mut impl Sink<Rank, Load>,
    ) {
        let Queue { rank, link: id, .. } = completion.queue;
        let Some(link) = self.named(completion.queue) else { return };
        let (request, result) = match completion.news {
            News::Ended(request, result) => (request, result),
            News::HeldUp { silent } => return self.rest(world, rank, id, silent),
        };
        link.outstanding -= 1;
        match request {
            Request::Send(frame, _) => {
                link.answers -= u32::from(frame.header.is_answer());
                link.arrived += u64::from(result.is_ok() && frame.header.ends_message());
            }
            Request::Read(read) => sink.pulled(read.id, read.buffer, result),
            Request::Board { covered, read: Some(board) } if result.is_ok() => {
                self.judge(world, rank, id, &board, covered)
            }
            Request::Probe | Request::Board { .. } => {}
        }
        match result {
            Ok(()) => self.adapter(rank).scheduler.handle_progress(LinkId(id)),
            Err(cause) => self.end(world, rank, id, cause),
        }
    }

    /// Returns `None` if no frame has arrived.
    fn read_frame(
        &mut self,
        world: &mut World,
        rank: Rank,
        sink: &mut impl Sink<Rank, Load>,
    ) -> Option<Flow> {
        let Some(arrival) = self.adapter(rank).arrivals.pop_front() else {
            return self.read_packet(world, rank, sink);
        };
        world.process(rank).stirred = true;
        self.admit_held_off(world, rank);
        let id = match world.settings.nic {
            Nic::Rc | Nic::Ud => {
                Some(arrival.number).inspect(|&id| self.come_up(world, rank, id, sink))
            }
            Nic::Dc => self.sort(world, rank, &arrival, sink),
        };
        let peer = id
            .map(|id| self.link(rank, id))
            .filter(|link| !link.severed)
            .and_then(|link| link.peer);
        if let (Some(id), proof::FAREWELL) = (peer.and(id), arrival.frame.header.kind) {
            self.hear_of_close(world, rank, id, arrival.frame.header.word);
        }
        let peer = peer.filter(|_| arrival.frame.header.kind < Header::KINDS);
        let flow = peer.map_or(Flow::Continue, |peer| arrival.frame.hand_to(sink, rank, peer));
        assert!(flow != Flow::Later, "a link that cannot hand over was told to wait");
        Some(flow)
    }

    /// Both ends of a link are known to be ready, so the protocol may have it.
    fn come_up(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        sink: &mut impl Sink<Rank, Load>,
    ) {
        if self.is_connecting(rank, id) {
            self.set_state(rank, id, State::Up);
            self.traffic.link_ends += 1;
        }
        let link = self.link(rank, id);
        if link.peer.is_none() && !link.severed {
            link.peer = sink.accepted(LinkId(id | NIC), &link.to, world.settings.nic_limits);
            if link.peer.is_none() {
                self.sever(world, rank, id, Cause::Aborted);
            }
        }
    }

    fn set_state(&mut self, rank: Rank, id: u32, state: State) {
        let link = self.link(rank, id);
        let before = std::mem::replace(&mut link.state, state);
        if matches!(before, State::Connecting(_)) && link.peer.is_some() {
            self.adapter(rank).calling -= 1;
        }
    }

    /// The ranks that have a link which is down and has not been released.
    pub fn unreleased(&self) -> impl Iterator<Item = Rank> {
        let has_one = |adapter: &Adapter| {
            adapter.links.iter().any(|(_, link)| matches!(link.state, State::Down))
        };
        (0..).zip(&self.adapters).filter(move |(_, adapter)| has_one(adapter)).map(|(rank, _)| rank)
    }
}
