//! All of a worker's transports as one: choosing among them for a peer, and dispatching on a link's number.

mod sleeping;

use std::{rc::Rc, time::Duration};

use crate::{
    Address, SetupError, TransportKind,
    config::Builder,
    loopback::{self, Loopback},
    memory::{Bytes, Memory, Pool},
    nic::Nic,
    proto::{
        Addresses, Cause, Exposure, Header, Landed, Limits, LinkId, PeerIndex, Pull, PullId,
        Remote, Sink, Transport, Urgency,
    },
    shm::SharedMemory,
    verbs::{Device, Port},
};

const NO_COMMON_TRANSPORT: Cause =
    Cause::Unreachable("the two workers have no transport in common that reaches it");

/// The transport for a peer, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The transport that carries this worker's messages to the peer.
    pub transport: TransportKind,
    /// Why that one, in words.
    pub reason: &'static str,
}

/// The adapter lies at the very start of a worker, where one register reaches both.
#[repr(C)]
pub(crate) struct Fabric {
    nic: Option<Nic>,
    shared_memory: Option<SharedMemory>,
    loopback: Loopback,
    address: Address,
    /// The transports that were tried and do not work, each with the reason.
    unavailable: Vec<(TransportKind, String)>,
}

impl Fabric {
    /// Starts each transport that `config` allows. One that fails is an error only if it or its device was named.
    pub fn new(config: &Builder, pool: &Rc<Pool>, store: &Rc<Pool>) -> Result<Self, SetupError> {
        let mut address = Address::generate().map_err(SetupError::system("get random numbers"))?;
        let mut unavailable = Vec::new();
        address.offer(TransportKind::Loopback);

        let mut nic = Nic::open(config, &mut address, store, &mut unavailable);

        // It comes last, since it tells peers the finished address.
        let mut shared_memory = None;
        if config.allows(TransportKind::SharedMemory) {
            let mut offering = address;
            offering.offer(TransportKind::SharedMemory);
            match SharedMemory::new(
                offering,
                Rc::clone(pool),
                config.connect_timeout,
                config.handover_limit,
            ) {
                Ok(transport) => (shared_memory, address) = (Some(transport), offering),
                Err(cause) => unavailable.push((TransportKind::SharedMemory, cause.to_string())),
            }
        }

        let was_named =
            config.transports.is_some() || (nic.is_none() && config.nic.device.name.is_some());
        // A device that is named is unusable for the reason that the transport which needs least gives.
        let plainest = unavailable
            .iter()
            .find(|(kind, _)| config.transports.is_none() && *kind == TransportKind::Rc);
        if let Some((transport, reason)) =
            plainest.or(unavailable.first()).filter(|_| was_named).cloned()
        {
            return Err(SetupError::Unavailable { transport, reason });
        }
        if let Some(nic) = &mut nic {
            nic.set_address(address);
        }
        let loopback = Loopback::default();
        Ok(Self { shared_memory, nic, loopback, address, unavailable })
    }

    pub fn device(&self) -> Option<&Device> {
        self.nic.as_ref().map(Nic::device)
    }

    pub fn port(&self) -> Option<&Port> {
        self.nic.as_ref().map(Nic::port)
    }

    pub fn shared_memory(&mut self) -> Option<&mut SharedMemory> {
        self.shared_memory.as_mut()
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn why_unavailable(&self, transport: TransportKind) -> Option<&str> {
        let tried = self
            .unavailable
            .iter()
            .find(|(kind, _)| *kind == transport)
            .map(|(_, reason)| reason.as_str());
        tried.or((!self.address.transports().contains(transport))
            .then_some("it was not among those asked for"))
    }

    #[inline(always)]
    fn poll_within_host(&mut self, sink: &mut impl Sink<Address, Memory>) {
        self.loopback.poll(sink);
        if let Some(transport) = &mut self.shared_memory {
            transport.poll(sink);
        }
    }

    /// The transport that carries messages to `peer`, or would.
    pub fn choose(&self, peer: &Address) -> Option<Choice> {
        let both_offer =
            |kind| self.address.transports().contains(kind) && peer.transports().contains(kind);
        let (transport, reason) = if *peer == self.address {
            (TransportKind::Loopback, "the peer is this worker")
        } else if both_offer(TransportKind::SharedMemory) && peer.shares_host_with(&self.address) {
            (TransportKind::SharedMemory, "the peer is the same user on this host")
        } else if both_offer(TransportKind::SharedMemory)
            && self.shared_memory.as_ref().is_some_and(|sm| sm.has_doorway(peer))
        {
            (TransportKind::SharedMemory, "the two met over a Unix socket")
        } else {
            return self.nic.as_ref()?.choose(peer);
        };
        Some(Choice { transport, reason })
    }
}

impl Drop for Fabric {
    /// Peers on this host hear first, since the adapter may linger.
    fn drop(&mut self) {
        self.shared_memory = None;
    }
}

/// Calls a method of the transport that `$link` belongs to.
macro_rules! on_link {
    ($fabric:expr, $link:expr, $method:ident($($argument:expr),*)) => {
        match $fabric {
            Fabric { shared_memory: Some(transport), .. } if !Nic::numbers($link) => {
                transport.$method($link, $($argument),*)
            }
            Fabric { nic: Some(transport), .. } if $link != loopback::LINK => {
                transport.$method($link, $($argument),*)
            }
            Fabric { loopback: transport, .. } => transport.$method($link, $($argument),*),
        }
    };
}

impl Transport for Fabric {
    type Address = Address;
    type Buffer = Memory;

    fn open(&mut self, address: &Address, peer: PeerIndex) -> Result<LinkId, Cause> {
        let choice = self.choose(address).ok_or(NO_COMMON_TRANSPORT)?;
        match (choice.transport, &mut self.shared_memory, &mut self.nic) {
            (TransportKind::Loopback, ..) => self.loopback.open(address, peer),
            (TransportKind::SharedMemory, Some(transport), _) => transport.open(address, peer),
            (.., Some(transport)) => transport.open(address, peer),
            _ => Err(NO_COMMON_TRANSPORT),
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink<Address, Memory>) {
        self.poll_within_host(sink);
        if let Some(transport) = &mut self.nic {
            transport.poll(sink);
        }
    }

    /// The adapter comes last, since nothing may follow a receive that goes straight to the caller.
    #[inline(always)]
    fn poll_directly(&mut self, sink: &mut impl Sink<Address, Memory>) -> Option<Landed<Memory>> {
        self.poll_within_host(sink);
        self.nic.as_mut()?.poll_directly(sink)
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink<Address, Memory>) {
        if let Some(transport) = &mut self.shared_memory {
            transport.tick(now, sink);
        }
        if let Some(transport) = &mut self.nic {
            transport.tick(now, sink);
        }
    }

    fn limits(&self, link: LinkId) -> &'static Limits {
        on_link!(self, link, limits())
    }

    #[inline]
    fn piece(&self, link: LinkId) -> usize {
        on_link!(self, link, piece())
    }

    fn is_connecting(&self, link: LinkId) -> bool {
        on_link!(self, link, is_connecting())
    }

    #[inline(always)]
    fn push(&mut self, link: LinkId, header: Header, body: Bytes<'_>, urgency: Urgency) -> bool {
        on_link!(self, link, push(header, body, urgency))
    }

    /// The adapter declines the loopback's link, which it does not have.
    #[inline(always)]
    fn push_small(&mut self, link: LinkId, header: Header, body: Bytes<'_>) -> bool {
        match (Nic::numbers(link), &mut self.nic, &mut self.shared_memory) {
            (true, Some(transport), _) => transport.push_small(link, header, body),
            (false, _, Some(transport)) => transport.push_small(link, header, body),
            _ => false,
        }
    }

    fn confirm(&mut self, link: LinkId, last_word: bool) -> u64 {
        on_link!(self, link, confirm(last_word))
    }

    fn is_answering(&mut self, link: LinkId) -> bool {
        on_link!(self, link, is_answering())
    }

    fn retries(&self, link: LinkId) -> u64 {
        on_link!(self, link, retries())
    }

    fn probe(&mut self, link: LinkId) {
        on_link!(self, link, probe())
    }

    #[inline]
    fn prefers_pull(&self, link: LinkId, buffer: &Memory) -> bool {
        on_link!(self, link, prefers_pull(buffer))
    }

    fn expose(&mut self, link: LinkId, buffer: &Memory) -> Option<Exposure> {
        on_link!(self, link, expose(buffer))
    }

    fn hand_over(&mut self, link: LinkId, buffer: &mut Memory) -> Option<Exposure> {
        on_link!(self, link, hand_over(buffer))
    }

    fn retract(&mut self, link: LinkId, exposure: Exposure, buffer: &mut Memory) {
        on_link!(self, link, retract(exposure, buffer))
    }

    fn unexpose(&mut self, link: LinkId, exposure: Exposure) {
        on_link!(self, link, unexpose(exposure))
    }

    fn pull(
        &mut self,
        link: LinkId,
        remote: Remote,
        length: usize,
        buffer: Memory,
        id: PullId,
    ) -> Pull<Memory> {
        on_link!(self, link, pull(remote, length, buffer, id))
    }

    fn write(&mut self, link: LinkId, remote: Remote, buffer: Memory, id: PullId) -> Pull<Memory> {
        on_link!(self, link, write(remote, buffer, id))
    }

    fn lend(
        &mut self,
        link: LinkId,
        remote: Remote,
        length: usize,
        sequence: u64,
    ) -> Option<Memory> {
        on_link!(self, link, lend(remote, length, sequence))
    }

    fn stow(&mut self, link: LinkId, addresses: &Addresses<Address>) -> bool {
        on_link!(self, link, stow(addresses))
    }

    fn sever(&mut self, link: LinkId, cause: Cause) {
        on_link!(self, link, sever(cause))
    }

    fn release(&mut self, link: LinkId) {
        on_link!(self, link, release())
    }
}
