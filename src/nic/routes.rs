//! The routes to other ports, each found when there is first something to send there.
//!
//! On RoCE the kernel may take a second to fail to find one. So routes are kept for each port, however many
//! workers are behind it, and after a failure no look-up is made for as long as that one took.

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::driver::{Driver, Path};
use crate::{
    mlx5::{PortAddress, UdAddress},
    proto::retry::Backoff,
};

/// A new link looks up a route that is older than this again, since an address can move to another host.
const FRESH: Duration = Duration::from_secs(10);

const RETRIES: Backoff =
    Backoff::new(Duration::from_millis(100), 2, Duration::from_secs(8)).expect("valid");

struct Known {
    route: Option<Path>,
    tried_at: Instant,
    /// After a failure, how long to wait.
    gap: Option<Duration>,
}

pub(super) struct Routes {
    driver: Driver,
    known: HashMap<PortAddress, Known>,
    paused_until: Instant,
}

impl Routes {
    pub fn new(driver: &Driver) -> Self {
        Self { driver: driver.clone(), known: HashMap::new(), paused_until: Instant::now() }
    }

    /// The route to a mailbox, unless it cannot be had now.
    pub fn find(&mut self, mailbox: &UdAddress) -> Option<Path> {
        let known = self.known.get(&mailbox.port);
        if let Some(route) = known.and_then(|known| known.route.clone()) {
            return Some(route);
        }
        let (start, gap) = (Instant::now(), known.and_then(|known| known.gap));
        let waiting = known.zip(gap).is_some_and(|(known, gap)| start < known.tried_at + gap);
        if waiting || start < self.paused_until {
            return None;
        }
        let route = self.driver.path(mailbox);
        let tried_at = Instant::now();
        if let Err(error) = &route {
            log::warn!("{}: {error}", mailbox.port.gid);
            self.paused_until = tried_at + (tried_at - start);
        }
        let (gap, route) = (route.is_err().then(|| RETRIES.after(gap)), route.ok());
        self.known.insert(mailbox.port, Known { route: route.clone(), tried_at, gap });
        route
    }

    pub fn forget_if_old(&mut self, port: &PortAddress) {
        let old = |known: &Known| known.route.is_some() && known.tried_at.elapsed() > FRESH;
        if self.known.get(port).is_some_and(old) {
            self.known.remove(port);
        }
    }
}
