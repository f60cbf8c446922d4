//! The two ways of driving an adapter: its raw rings, or its provider library. They look the same on the wire.

use std::rc::Rc;

use drainline_rdma_core_sys as sys;

use crate::{
    mlx5::{Adapter, AddressVector, CqeSize, Fault, Receiver, UdAddress, XrcDomain},
    proto::{Cause, reliable::UNANSWERED},
    verbs::{AddressHandle, Device, Error, Polled, ProviderReceiver, QpNumber, Status},
};

#[derive(Clone)]
pub(super) enum Driver {
    Rings(Adapter),
    Provider(Device),
}

/// The way to a port.
#[derive(Clone)]
pub(super) enum Path {
    Rings(AddressVector),
    Provider(Rc<AddressHandle>),
}

impl Driver {
    pub fn device(&self) -> &Device {
        match self {
            Self::Rings(adapter) => adapter.device(),
            Self::Provider(device) => device,
        }
    }

    /// Only the rings make one for XRC, which takes a `domain`.
    pub fn inbox(
        &self,
        buffers: usize,
        len: usize,
        size: CqeSize,
        domain: Option<&XrcDomain>,
    ) -> Result<Inbox, Error> {
        Ok(match self {
            Self::Rings(adapter) => {
                let receiver = match domain {
                    Some(domain) => adapter.xrc_receiver(domain, buffers, len, size),
                    None => adapter.receiver(buffers, len, size),
                };
                Inbox::Rings(receiver?, adapter.clone())
            }
            Self::Provider(device) => Inbox::Provider(ProviderReceiver::new(device, buffers, len)?),
        })
    }

    pub fn path(&self, mailbox: &UdAddress) -> Result<Path, Error> {
        Ok(match self {
            Self::Rings(adapter) => Path::Rings(adapter.ud_route(mailbox)?),
            Self::Provider(device) => {
                Path::Provider(Rc::new(AddressHandle::new(device, &mailbox.port)?))
            }
        })
    }
}

/// Why a request or a receive failed, as far as the transport cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// The peer had no receive posted.
    NotReady,
    /// The peer did not answer.
    Silent,
    /// The peer's program did not answer, where nothing else can.
    Unanswered,
    /// The sender abandoned a message that it will send again.
    Aborted,
    Other(&'static str),
}

impl Failure {
    /// How it ends a link that cannot get over it.
    pub fn cause(self) -> Cause {
        match self {
            Self::Silent => Cause::Died,
            Self::Unanswered => UNANSWERED,
            Self::NotReady => Cause::Device("that the peer has no receive posted"),
            Self::Aborted => Cause::Device("an abandoned message"),
            Self::Other(cause) => Cause::Device(cause),
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        match fault {
            _ if fault.is_not_ready() => Self::NotReady,
            _ if fault.is_unreachable() => Self::Silent,
            _ if fault.is_aborted() => Self::Aborted,
            _ => Self::Other(fault.cause()),
        }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        match status.code {
            sys::IBV_WC_RNR_RETRY_EXC_ERR => Self::NotReady,
            sys::IBV_WC_RETRY_EXC_ERR => Self::Silent,
            sys::IBV_WC_REM_ABORT_ERR => Self::Aborted,
            _ => Self::Other(status.cause),
        }
    }
}

/// A message's immediate, if it has one, and its bytes.
pub(super) type Received<'a> = Result<(Option<u32>, &'a [u8]), Failure>;

/// Receive buffers that are always posted. It also stands for its driver in making the queues that feed it.
pub(super) enum Inbox {
    Rings(Receiver, Adapter),
    Provider(ProviderReceiver),
}

impl Inbox {
    pub fn device(&self) -> &Device {
        match self {
            Self::Rings(_, adapter) => adapter.device(),
            Self::Provider(receiver) => receiver.device(),
        }
    }

    #[inline(always)]
    pub fn is_ready(&mut self) -> bool {
        match self {
            Self::Rings(receiver, _) => receiver.is_ready(),
            Self::Provider(receiver) => receiver.is_ready(),
        }
    }

    #[inline(always)]
    pub fn poll_send_with(&mut self) -> Polled<'_> {
        match self {
            Self::Provider(receiver) => receiver.poll_send_with(),
            rings => rings.poll_new_send_with(),
        }
    }

    /// The same, when every arrival that an earlier call has found has also been taken.
    #[inline(always)]
    pub fn poll_new_send_with(&mut self) -> Polled<'_> {
        match self {
            Self::Provider(receiver) => receiver.poll_new_send_with(),
            Self::Rings(receiver, _) => {
                if !receiver.is_ready() {
                    return Polled::Nothing;
                }
                receiver.poll_send_with().map_or(Polled::Other, |(queue, immediate, bytes)| {
                    Polled::SendWith(queue, immediate, bytes)
                })
            }
        }
    }

    /// The next arrival, and the queue that it came on.
    pub fn poll(&mut self) -> Option<(QpNumber, Received<'_>)> {
        match self {
            Self::Rings(receiver, _) => receiver.poll().map(|arrival| {
                (arrival.qp, arrival.message.map(|m| (m.immediate, m.bytes)).map_err(Into::into))
            }),
            Self::Provider(receiver) => {
                receiver.poll().map(|(queue, received)| (queue, received.map_err(Into::into)))
            }
        }
    }

    /// Asks for a wake-up at the next arrival, and says whether none is waiting.
    pub fn arm(&mut self) -> bool {
        match self {
            Self::Rings(receiver, _) => receiver.arm(),
            Self::Provider(receiver) => receiver.arm(),
        }
    }

    pub fn capacity(&self) -> usize {
        match self {
            Self::Rings(receiver, _) => receiver.capacity(),
            Self::Provider(receiver) => receiver.capacity(),
        }
    }
}
