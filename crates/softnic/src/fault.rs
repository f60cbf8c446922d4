//! The ways in which the adapter can be awkward, and the seeded dice that decide when.

use std::str::FromStr;
use std::time::Duration;

use strum::VariantNames;

/// Something that hardware may do to a correct driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum FaultKind {
    /// A WQE is fetched some time after its doorbell.
    LateWqe,
    /// A payload moves some time after its WQE was fetched, so an SRQ completes out of order.
    LatePayload,
    /// A CQE is written some time after its work was done.
    LateCompletion,
    /// A responder answers "not ready" although a receive is posted.
    Rnr,
    /// A DC message uses up a receive, is aborted, and is sent again.
    AbortedReceive,
    /// A WQE ends in "retries exceeded", whether or not it reached the peer.
    RetriesExceeded,
    /// A UD packet is lost.
    LostDatagram,
    /// The sender's port goes down for up to 20 ms.
    PortDown,
    /// A memory registration fails with `ENOMEM`.
    FailedRegistration,
}

/// A kind of fault and how often it strikes. Its text form is `KIND` or `KIND=CHANCE`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Fault {
    /// What happens.
    pub kind: FaultKind,
    /// The probability at each opportunity, from 0 to 1.
    pub chance: f64,
}

impl From<FaultKind> for Fault {
    /// The fault at its usual chance.
    fn from(kind: FaultKind) -> Self {
        let chance = match kind {
            FaultKind::RetriesExceeded | FaultKind::PortDown => 0.001,
            FaultKind::Rnr | FaultKind::AbortedReceive => 0.02,
            _ => 0.1,
        };
        Self { kind, chance }
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, chance) = text.split_once('=').map_or((text, None), |(n, c)| (n, Some(c)));
        let kind: FaultKind = name.parse().map_err(|_| {
            format!("no fault is called `{name}`; choose from {}", FaultKind::VARIANTS.join(", "))
        })?;
        match chance.map(str::parse) {
            None => Ok(kind.into()),
            Some(Ok(chance)) if (0.0..=1.0).contains(&chance) => Ok(Self { kind, chance }),
            Some(_) => Err(format!("the chance in `{text}` must be a number from 0 to 1")),
        }
    }
}

/// Each fault has its own stream of numbers, so that its n-th opportunity has the same outcome
/// for one seed however the other faults' opportunities interleave with it.
pub struct Dice(Vec<(Fault, fastrand::Rng)>);

impl Dice {
    pub fn new(faults: &[Fault], seed: u64) -> Self {
        let stream = |fault: &Fault| fastrand::Rng::with_seed(seed ^ (fault.kind as u64) << 56);
        Self(faults.iter().map(|fault| (*fault, stream(fault))).collect())
    }

    /// If the fault strikes now, how hard, from 0 to 1.
    pub fn roll(&mut self, kind: FaultKind) -> Option<f64> {
        let (fault, stream) = self.0.iter_mut().rfind(|(fault, _)| fault.kind == kind)?;
        (stream.f64() < fault.chance).then(|| stream.f64())
    }
}

/// How late a fault of this strength makes things: mostly microseconds, at worst 2 ms.
pub fn lateness(strength: f64) -> Duration {
    Duration::from_micros(20).mul_f64(100f64.powf(strength))
}
