//! The buffers into which a worker's frames arrive.
//!
//! RC, DC and UD queues all feed one receive queue. XRC can feed only a queue that was made for it, so a worker that
//! also has other transports makes a second when it first meets an XRC peer, and until then pays nothing for it.

use rustix::process::{Resource, getrlimit};

use super::{
    FRAME, WINDOW_BUFFERS,
    driver::{Driver, Inbox},
    wire,
};
use crate::mlx5::{CqeSize, Error, XrcDomain};

/// With this much locked memory allowed, a worker posts [`MANY_BUFFERS`] receives.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;
const MANY_BUFFERS: usize = 4095;
const FEWEST_BUFFERS: usize = 31;

pub(super) struct Inboxes {
    pub first: Inbox,
    pub second: Option<Box<Inbox>>,
    /// The domain of the worker's XRC connections, if it takes any.
    domain: Option<XrcDomain>,
    driver: Driver,
    /// How many buffers each is to have, if the user has said.
    buffers: Option<usize>,
}

impl Inboxes {
    /// With `only_xrc`, the first is the one for XRC.
    pub fn new(
        driver: &Driver,
        buffers: Option<usize>,
        domain: Option<XrcDomain>,
        only_xrc: bool,
    ) -> Result<Self, Error> {
        let first = make(driver, buffers, domain.as_ref().filter(|_| only_xrc))?;
        Ok(Self { first, second: None, domain, driver: driver.clone(), buffers })
    }

    /// The inbox for XRC and its domain, if the worker has XRC.
    pub fn xrc(&mut self) -> Result<Option<(&Inbox, &XrcDomain)>, Error> {
        let Some(domain) = &self.domain else { return Ok(None) };
        let inbox = match (&self.first, &mut self.second) {
            (first @ Inbox::Rings(receiver, _), _) if receiver.xrc_route().is_some() => first,
            (_, Some(second)) => second,
            (_, none) => none.insert(Box::new(make(&self.driver, self.buffers, Some(domain))?)),
        };
        Ok(Some((inbox, domain)))
    }

    /// Asks for a wake-up at the next arrival, and says whether none is waiting.
    pub fn arm(&mut self) -> bool {
        self.first.arm() && self.second.as_mut().is_none_or(|second| second.arm())
    }
}

/// Posts as many receive buffers as were asked for, or as the locked-memory limit suggests and allows.
fn make(
    driver: &Driver,
    buffers: Option<usize>,
    domain: Option<&XrcDomain>,
) -> Result<Inbox, Error> {
    let make = |buffers| driver.inbox(buffers, 2 * wire::WORD + FRAME, CqeSize::Bytes128, domain);
    if let Some(buffers) = buffers {
        return make(buffers);
    }
    let ample = getrlimit(Resource::Memlock).current.is_none_or(|max| max >= AMPLE_LOCKED_MEMORY);
    let mut buffers = if ample { MANY_BUFFERS } else { WINDOW_BUFFERS };
    loop {
        match make(buffers) {
            Err(error @ (Error::LockedMemory { .. } | Error::OutOfRange { .. }))
                if buffers > FEWEST_BUFFERS =>
            {
                log::warn!("{error}; trying half as many receive buffers");
                buffers /= 2;
            }
            outcome => return outcome,
        }
    }
}
