//! Finds out what the adapter can do, by trying it. Whatever is missing removes only what needs it.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use super::{
    Nic,
    dc::Dc,
    driver::{Driver, Inbox},
    inboxes::Inboxes,
    link::Links,
    mailbox::Mailbox,
    provider_lane::ProviderLane,
    routes::Routes,
    staging::Staging,
    wire,
};
use crate::{
    Address,
    TransportKind::{self, DcX, Rc, RcX, Ud, Xrc},
    config::Builder,
    memory::Pool,
    mlx5::{Adapter, XrcDomain},
    verbs::{Device, Error},
};

const RINGS_ONLY: [TransportKind; 3] = [RcX, DcX, Xrc];
const ANY_DRIVER: [TransportKind; 2] = [Rc, Ud];

impl Nic {
    /// Opens the adapter if a transport that needs it is allowed, and enters its location and what it offers in
    /// `address`. Each such transport that does not work joins `unavailable`, with the reason. Pass the finished
    /// address to [`set_address`](Self::set_address).
    pub fn open(
        config: &Builder,
        address: &mut Address,
        store: &std::rc::Rc<Pool>,
        unavailable: &mut Vec<(TransportKind, String)>,
    ) -> Option<Self> {
        let mut attempt = |kinds: &[TransportKind], open: &dyn Fn() -> Result<Driver, Error>| {
            let nic =
                open().and_then(|driver| Self::start(&driver, config, address, store, unavailable));
            let wanted = kinds.iter().copied().filter(|&kind| config.allows(kind));
            nic.map_err(|error| unavailable.extend(wanted.map(|kind| (kind, explain(&error))))).ok()
        };
        let (options, allows_any) =
            (&config.nic.device, |kinds: &[_]| kinds.iter().any(|&kind| config.allows(kind)));
        // `ud` goes on whichever driver the others take, and alone prefers the rings.
        let by_rings = allows_any(&RINGS_ONLY) || (config.allows(Ud) && !config.allows(Rc));
        let rings =
            by_rings.then(|| attempt(&RINGS_ONLY, &|| Adapter::open(options).map(Driver::Rings)));
        rings.flatten().or_else(|| {
            allows_any(&ANY_DRIVER)
                .then(|| attempt(&ANY_DRIVER, &|| Device::open(options).map(Driver::Provider)))?
        })
    }

    fn start(
        driver: &Driver,
        config: &Builder,
        address: &mut Address,
        store: &std::rc::Rc<Pool>,
        unavailable: &mut Vec<(TransportKind, String)>,
    ) -> Result<Self, Error> {
        let settings = &config.nic;

        let (mailbox, staging) = (Mailbox::new(driver, address)?, Staging::new(driver.device())?);
        let on_rings = matches!(driver, Driver::Rings(_));
        let xrc = (on_rings && config.allows(Xrc)).then(|| XrcDomain::open(driver.device(), None));
        let domain = xrc.as_ref().and_then(|opened| opened.as_ref().ok().cloned());
        let only_xrc = ![RcX, DcX, Rc, Ud].into_iter().any(|kind| config.allows(kind));
        let inboxes = Inboxes::new(driver, settings.receive_buffers, domain, only_xrc)?;

        let (mut dc, key) = (None, address.key());
        let mut note = |kind, trial: Result<(), Error>| match trial {
            _ if !config.allows(kind) => {}
            Ok(()) => address.offer(kind),
            Err(error) => unavailable.push((kind, format!("{}: {error}", refusal(kind)))),
        };
        match &inboxes.first {
            Inbox::Rings(receiver, adapter) => {
                // Every mlx5 has RC, and the rings serve a peer's `rc` as well as the provider would.
                [RcX, Rc].into_iter().for_each(|kind| note(kind, Ok(())));
                if config.allows(DcX) {
                    let made =
                        Dc::new(adapter, receiver, key, settings.initiators, settings.retries);
                    note(DcX, made.map(|made| dc = Some(Box::new(made))));
                }
            }
            Inbox::Provider(receiver) if config.allows(Rc) => {
                note(Rc, ProviderLane::new(receiver).map(drop));
            }
            Inbox::Provider(_) => {}
        }
        xrc.into_iter().for_each(|opened| note(Xrc, opened.map(drop)));
        // The mailbox is a datagram queue, so that has been tried.
        note(Ud, Ok(()));
        address.set_nic(wire::location(
            &mailbox.address(),
            dc.as_deref().map(Dc::terms).unwrap_or_default(),
        ));

        let links = Links {
            dc,
            ud: None,
            table: Default::default(),
            gates: Default::default(),
            watched: Vec::new(),
            transferring: Vec::new(),
            connecting: Vec::new(),
            ending: Vec::new(),
            busy: false,
            stirred: false,
            connections: 0,
            next_call: Duration::MAX,
            next_proof: Duration::ZERO,
            now: Duration::ZERO,
            // Random, with room to count up.
            last_token: RandomState::new().hash_one(address.id()) >> 1,
            last_refused: None,
            routes: Routes::new(driver),
            exposures: Default::default(),
            staging,
            mailbox: Box::new(mailbox),
            device: driver.device().clone(),
            address: *address,
            store: store.clone(),
            settings: settings.clone(),
            connect_timeout: config.connect_timeout,
        };
        Ok(Self::new(inboxes, links))
    }
}

fn refusal(kind: TransportKind) -> &'static str {
    match kind {
        DcX => "the adapter would not make a DC target and initiator",
        Xrc => "the adapter has no XRC, or it is turned off",
        _ => "the adapter would not make a reliable connection",
    }
}

fn explain(error: &Error) -> String {
    match error {
        Error::NoKernelSupport | Error::NoDevice => {
            format!("{error}; to try it without an adapter, run under `drainline softnic --`")
        }
        _ => error.to_string(),
    }
}
