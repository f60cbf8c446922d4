//! What happens at the far end of a message. None of it needs the receiving process to run.

use super::receive::Receive;
use super::region::REMOTE_READ;
use super::requester::{Sender, Stop, Work};
use super::transfer::{CHUNK, Refusal};
use super::{Attributes, Device, Owner, REMOTE_ATOMIC, REMOTE_WRITE, State};
use crate::address::{Path, datagram_header, mtu_bytes, mtu_code};
use crate::cqe::{Cqe, Kind, Source, Syndrome};
use crate::events::Event;
use crate::fault::lateness;
use crate::rule::Breach;
use crate::wqe::{Opcode, Pointer, Transport, Wqe};
use crate::{FaultKind, Link, Rule};

const HEADER: usize = 40;
/// A qkey with this bit stands for the sending QP's own.
const OWN_QKEY: u64 = 1 << 31;

/// The responder's side of a message.
#[derive(Clone, Copy)]
struct Target {
    qpn: u32,
    owner: Owner,
    domain: u32,
    transport: Transport,
    attributes: Attributes,
    scatter: u64,
    path: Path,
    /// On XRC, the SRQ that the message names, if the target's domain has it. The owner and domain are then its.
    srq: Option<u32>,
}

impl Device {
    /// The QP that accepts this WQE's packets. Any other drops them without a word.
    fn route(&self, sender: Sender, wqe: &Wqe) -> Option<Target> {
        let (link, own) = (self.options.link, sender.attributes);
        let (path, qpn, key) =
            wqe.vector.map_or((own.path, own.peer, 0), |v| (v.path, v.qpn, v.key));
        let host = path.destination(link, sender.owner.host)?;
        let qp = self.qps.get(&qpn).filter(|qp| qp.owner.host == host)?;
        let theirs = qp.attributes;
        let accepts = match (sender.transport, qp.transport) {
            (Transport::Rc, Transport::Rc) | (Transport::XrcInitiator, Transport::XrcTarget) => {
                (theirs.peer, theirs.receive_psn) == (sender.qpn, own.send_psn)
                    && theirs.path.destination(link, host) == Some(sender.owner.host)
            }
            (Transport::Dci, Transport::Dct) => key == qp.dc_key,
            (Transport::Ud, Transport::Ud) => {
                theirs.qkey == if key & OWN_QKEY == 0 { key as u32 } else { own.qkey }
            }
            _ => false,
        };
        let up = self.port_is_up(host) && self.port_is_up(sender.owner.host);
        let named = wqe.srq.and_then(|srqn| self.srqs.get(&srqn));
        let named =
            named.filter(|srq| srq.extension.is_some_and(|xrc| Some(xrc.domain) == qp.xrc_domain));
        let (owner, domain) = named.map_or((qp.owner, qp.domain), |srq| (srq.owner, srq.domain));
        let (transport, scatter) = (qp.transport, qp.scatter);
        (accepts && up && matches!(qp.state, State::Rtr | State::Rts)).then_some(Target {
            qpn,
            owner,
            domain,
            transport,
            attributes: theirs,
            scatter,
            path,
            srq: named.and(wqe.srq),
        })
    }

    fn arrival(&self, sender: Sender, to: Target, wqe: &Wqe) -> Cqe {
        let (link, host) = (self.options.link, sender.owner.host);
        let gid = to.path.source(link, host).ok().flatten();
        let (lid, low_flags) = match gid.filter(|_| link == Link::Roce) {
            None => (host.lid(), to.path.service_level),
            Some(gid) if !gid.roce_v2 => (0, 0),
            Some(gid) => (0, if gid.address.to_ipv4_mapped().is_some() { 2 } else { 1 }),
        };
        let has_header = gid.is_some() && to.transport == Transport::Ud;
        let (kind, immediate) = match wqe.opcode {
            Opcode::SendImm => (Kind::SendImm, wqe.immediate),
            Opcode::WriteImm => (Kind::WriteImm, wqe.immediate),
            _ => (Kind::Send, 0),
        };
        let source = Source { qpn: sender.qpn, lid, flags: u8::from(has_header) << 4 | low_flags };
        Cqe {
            kind,
            immediate,
            source,
            length: wqe.length() as u32,
            solicited: wqe.solicited(),
            ..Cqe::default()
        }
    }

    /// A late payload is rolled once, after the responder has set a receive aside.
    fn begin(&mut self, sender: Sender, work: &mut Work) -> Result<(), Stop> {
        if std::mem::replace(&mut work.begun, true) {
            return Ok(());
        }
        self.roll(sender.owner, FaultKind::LatePayload)
            .map_or(Ok(()), |s| Err(Stop::Pause(lateness(s))))
    }

    pub(super) fn send_datagram(&mut self, sender: Sender, work: &mut Work) -> Result<(), Stop> {
        self.begin(sender, work)?;
        let (link, wqe) = (self.options.link, &work.wqe);
        let mtu = mtu_bytes(mtu_code(link));
        if wqe.length() > mtu {
            let breach = (Rule::Length, format!("a datagram must fit the MTU of {mtu}"));
            return Err(self.refuse(sender, wqe, breach, Syndrome::LocalLength));
        }
        let length = wqe.length() as usize;
        self.gather(sender, wqe, 0, length)?;
        let Some((to, receive)) =
            self.route(sender, wqe).and_then(|to| Some((to, self.take_receive(to.qpn)?)))
        else {
            self.log.trace(sender.owner.memory, format_args!("dropped qp={:#x}", sender.qpn));
            return Ok(());
        };
        let source = to.path.source(link, sender.owner.host).ok().flatten();
        let (offset, count) = match source.zip(to.path.global) {
            Some((source, global)) => {
                self.bounce.copy_within(..length, HEADER);
                self.bounce[..HEADER].copy_from_slice(&datagram_header(source, global, length));
                (0, HEADER + length)
            }
            None => (HEADER as u64, length),
        };
        let total = HEADER + length;
        let fits = self.check_room(to, wqe, &receive, total as u64);
        if fits.and_then(|()| self.fill(to, wqe, &receive, offset, count)).is_ok() {
            let cqe = Cqe { length: total as u32, ..self.arrival(sender, to, wqe) };
            self.complete_receive(to.qpn, &receive, cqe);
        }
        Ok(())
    }

    pub(super) fn send_reliably(&mut self, sender: Sender, work: &mut Work) -> Result<(), Stop> {
        let to = self.route(sender, &work.wqe).ok_or(Stop::NoAnswer)?;
        let remote = self.admit(sender, to, &work.wqe)?;
        let needs_receive = work.wqe.opcode.is_send() || work.wqe.opcode == Opcode::WriteImm;
        let receive = needs_receive.then(|| self.claim(sender, to, work.begun)).transpose()?;
        self.begin(sender, work)?;

        let (wqe, offset) = (&work.wqe, work.moved);
        let count = (wqe.length() - offset).min(CHUNK as u64) as usize;
        let mut scattered = vec![];
        if wqe.opcode.fetches() {
            self.serve(to, wqe, remote + offset, count)?;
            if wqe.signalled() && wqe.length() <= sender.scatter {
                work.scattered = self.bounce[..count].to_vec();
            } else {
                let local = (sender.owner.memory, sender.domain);
                let landed = self.scatter(local, &wqe.pointers(), offset, count);
                landed.map_err(|_| Stop::Fail(Syndrome::LocalProtection))?;
            }
        } else {
            self.gather(sender, wqe, offset, count)?;
            match receive.as_ref().filter(|_| wqe.opcode.is_send()) {
                None if count == 0 => {}
                None => {
                    // Programs poll the last word of a write, though verbs promises no order.
                    let written =
                        to.owner.memory.publish(remote + offset, &self.bounce[..count], 8);
                    self.log.dma(written).ok_or(Stop::NoAnswer)?;
                }
                Some(receive) => {
                    self.check_room(to, wqe, receive, wqe.length())?;
                    match wqe.length() <= to.scatter {
                        true => scattered = self.bounce[..count].to_vec(),
                        false => self.fill(to, wqe, receive, offset, count)?,
                    }
                }
            }
        }
        work.moved += count as u64;
        if work.moved < wqe.length() {
            return Err(Stop::Yield);
        }
        self.acknowledge(sender, to);
        if let Some(receive) = receive {
            self.complete_receive(
                to.qpn,
                &receive,
                Cqe { scattered, ..self.arrival(sender, to, wqe) },
            );
        }
        Ok(())
    }

    /// Both ends move on to the next message. Sequence numbers need only stay in step, so they
    /// count messages and not packets.
    fn acknowledge(&mut self, sender: Sender, to: Target) {
        let next = (sender.attributes.send_psn + 1) & 0xff_ffff;
        self.qps.entry(sender.qpn).and_modify(|qp| qp.attributes.send_psn = next);
        self.qps.entry(to.qpn).and_modify(|qp| {
            qp.attributes.receive_psn = next;
            qp.inbound.remove(&sender.qpn);
        });
    }

    /// Checks a request, and returns where its remote range lies in the responder's process.
    fn admit(&mut self, sender: Sender, to: Target, wqe: &Wqe) -> Result<u64, Stop> {
        let right = match wqe.opcode {
            Opcode::Read => REMOTE_READ,
            opcode if opcode.is_atomic() => REMOTE_ATOMIC,
            _ => REMOTE_WRITE,
        };
        let (ours, theirs) = (sender.attributes, to.attributes);
        let is_connected = to.transport.is_connected();
        let invalid = |rule, why: &str| Err(((rule, why.into()), Syndrome::RemoteInvalidRequest));
        let verdict: Result<u64, (Breach, Syndrome)> = match wqe.remote {
            _ if wqe.srq != to.srq => {
                invalid(Rule::Address, "the target's XRC domain has no SRQ of that number")
            }
            _ if is_connected
                && ours.mtu != theirs.mtu
                && wqe.length() > mtu_bytes(ours.mtu.min(theirs.mtu)) =>
            {
                invalid(Rule::QpAttributes, "the two ends have different path MTUs")
            }
            _ if wqe.opcode.fetches() && is_connected && theirs.reads_in == 0 => {
                invalid(Rule::QpAttributes, "the responder's max_dest_rd_atomic is 0")
            }
            None => Ok(0),
            Some(_) if theirs.access & right == 0 => {
                invalid(Rule::QpAttributes, "the responder's access flags forbid this operation")
            }
            Some(Pointer { length: 0, .. }) => Ok(0),
            Some(remote) if wqe.opcode.is_atomic() && !remote.address.is_multiple_of(8) => {
                invalid(Rule::WqeOpcode, "an atomic's address must be a multiple of 8")
            }
            Some(remote) => self
                .regions
                .translate(remote, to.domain, right)
                .map_err(|breach| (breach, Syndrome::RemoteAccess)),
        };
        verdict.map_err(|(breach, syndrome)| {
            let stop = self.refuse(sender, wqe, breach, syndrome);
            // A DCT serves many peers, and outlives the mistake of one.
            if is_connected {
                let access = syndrome == Syndrome::RemoteAccess;
                self.raise_on_qp(
                    to.qpn,
                    if access { Event::QpAccessError } else { Event::QpRequestError },
                );
                self.fail(to.qpn);
            }
            stop
        })
    }

    /// The receive that this sender's message is being written into, taken now if it has none.
    fn claim(&mut self, sender: Sender, to: Target, begun: bool) -> Result<Receive, Stop> {
        if begun {
            let held = self.qps.get(&to.qpn).and_then(|qp| qp.inbound.get(&sender.qpn));
            return held.cloned().ok_or(Stop::NoAnswer);
        }
        let ready = self.roll(to.owner, FaultKind::Rnr).is_none();
        let take = || match to.srq {
            Some(srqn) => self.take_named(srqn),
            None => self.take_receive(to.qpn),
        };
        let Some(receive) = ready.then(take).flatten() else {
            return Err(if to.owner.memory.is_gone() {
                Stop::NoAnswer
            } else {
                Stop::NotReady(to.attributes.rnr_timer)
            });
        };
        if to.transport == Transport::Dct
            && let Some(strength) = self.roll(to.owner, FaultKind::AbortedReceive)
        {
            self.fail_receive(to.qpn, &receive, Syndrome::Aborted);
            return Err(Stop::Pause(lateness(strength)));
        }
        self.qps
            .entry(to.qpn)
            .and_modify(|qp| drop(qp.inbound.insert(sender.qpn, receive.clone())));
        Ok(receive)
    }

    /// Fills the bounce buffer with the answer to a read or an atomic.
    fn serve(&mut self, to: Target, wqe: &Wqe, address: u64, count: usize) -> Result<(), Stop> {
        let memory = to.owner.memory;
        self.log.dma(memory.read(address, &mut self.bounce[..count])).ok_or(Stop::NoAnswer)?;
        let Some((value, compare)) = wqe.operands else { return Ok(()) };
        // Atomic against the adapter's other work, and not against the processor.
        let old = u64::from_ne_bytes(std::array::from_fn(|i| self.bounce[i]));
        let new = match wqe.opcode {
            Opcode::FetchAdd => old.wrapping_add(value),
            _ if old == compare => value,
            _ => return Ok(()),
        };
        self.log.dma(memory.write(address, &new.to_ne_bytes())).ok_or(Stop::NoAnswer)
    }

    fn check_room(
        &mut self,
        to: Target,
        wqe: &Wqe,
        receive: &Receive,
        length: u64,
    ) -> Result<(), Stop> {
        if length <= receive.room() {
            return Ok(());
        }
        let breach = (Rule::Length, format!("{length} bytes met a receive of {}", receive.room()));
        self.spoil(to, wqe, receive, breach, Syndrome::LocalLength);
        Err(Stop::Fail(Syndrome::RemoteInvalidRequest))
    }

    fn fill(
        &mut self,
        to: Target,
        wqe: &Wqe,
        receive: &Receive,
        offset: u64,
        count: usize,
    ) -> Result<(), Stop> {
        match self.scatter((to.owner.memory, receive.domain), &receive.buffers, offset, count) {
            Ok(()) => Ok(()),
            Err(Refusal::Unreachable) => Err(Stop::NoAnswer),
            Err(Refusal::Key(breach)) => {
                self.spoil(to, wqe, receive, breach, Syndrome::LocalProtection);
                Err(Stop::Fail(Syndrome::RemoteOperation))
            }
        }
    }

    /// Ends a receive that cannot take its message.
    fn spoil(
        &mut self,
        to: Target,
        wqe: &Wqe,
        receive: &Receive,
        (rule, why): Breach,
        syndrome: Syndrome,
    ) {
        self.log.violate(
            to.owner.memory,
            rule,
            format!("receiving on QP {:#x}, {why}: {wqe}", to.qpn),
        );
        self.qps.entry(to.qpn).and_modify(|qp| drop(qp.inbound.remove(&wqe.head.qpn())));
        self.fail_receive(to.qpn, receive, syndrome);
        if to.transport != Transport::Dct {
            self.fail(to.qpn);
        }
    }
}
