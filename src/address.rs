//! The blob that lets one worker reach another, and its text form.

use std::{fmt, fs, os::unix::fs::MetadataExt, str::FromStr};

use rustix::rand::{GetRandomFlags, getrandom};
use thiserror::Error;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{TransportKind, TransportSet};

/// The version of everything that two workers must agree on: addresses, handshakes, frames and segments.
const WIRE_VERSION: u8 = 2;
const TEXT_PREFIX: &str = "drainline:";

/// The part of an address that says where a worker's network adapter is. It is all zeros without one.
pub(crate) type NicLocation = [u8; 30];

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    version: u8,
    transports: u8,
    id: [u8; 8],
    key: [u8; 8],
    host: [u8; 8],
    nic: NicLocation,
}

/// Where a worker is, and the right to connect to it.
///
/// Pass it by any means, as [bytes](Self::as_bytes) or as the text that `Display` writes and `FromStr`
/// reads. Whoever holds it can send to the worker, so treat it as a secret; `Debug` leaves the secret out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(Fields);

/// Why bytes or text are not an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum AddressError {
    /// The text is something else.
    #[error("not a drainline address: one is \"{TEXT_PREFIX}\" followed by hexadecimal digits")]
    Syntax,

    /// Part of the address is missing, or more follows it.
    #[error("an address has {len} bytes and this has {0}; was it copied whole?", len = Address::LEN)]
    Length(usize),

    /// The address is from an incompatible release.
    #[error(
        "the peer speaks wire version {0} and this build speaks {WIRE_VERSION}; run the same release on both sides"
    )]
    Version(u8),
}

impl Address {
    /// The length of the byte form.
    pub const LEN: usize = size_of::<Fields>();

    /// A new identity on this host, which offers nothing yet.
    pub(crate) fn generate() -> rustix::io::Result<Self> {
        let mut fields =
            Fields { version: WIRE_VERSION, host: this_host(), ..Fields::new_zeroed() };
        getrandom(&mut fields.id, GetRandomFlags::empty())?;
        getrandom(&mut fields.key, GetRandomFlags::empty())?;
        Ok(Self(fields))
    }

    /// Reads the byte form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        match bytes.first() {
            Some(&version) if version != WIRE_VERSION => Err(AddressError::Version(version)),
            _ => Fields::read_from_bytes(bytes)
                .map(Self)
                .map_err(|_| AddressError::Length(bytes.len())),
        }
    }

    /// The byte form, [`LEN`](Self::LEN) long.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// The transports by which the worker can be reached.
    pub fn transports(&self) -> TransportSet {
        TransportSet::from_bits(self.0.transports)
    }

    pub(crate) fn offer(&mut self, transport: TransportKind) {
        self.0.transports = self.transports().with(transport).bits();
    }

    /// The worker's random name, which is no secret.
    pub(crate) fn id(&self) -> u64 {
        u64::from_be_bytes(self.0.id)
    }

    /// What a connecting worker shows to prove that it holds this address.
    pub(crate) fn key(&self) -> u64 {
        u64::from_be_bytes(self.0.key)
    }

    /// Whether the two workers can meet over a Unix socket.
    pub(crate) fn shares_host_with(&self, other: &Self) -> bool {
        self.0.host == other.0.host
    }

    pub(crate) fn nic(&self) -> &NicLocation {
        &self.0.nic
    }

    pub(crate) fn set_nic(&mut self, location: NicLocation) {
        self.0.nic = location;
    }
}

/// A digest of the running kernel, the network namespace and the user: what must be the same for shared
/// memory. Where `/proc` is missing, hosts look alike and a connect between two finds nobody there.
fn this_host() -> [u8; 8] {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or_default();
    let network = fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino());
    let user = u64::from(rustix::process::geteuid().as_raw());
    (boot as u64 ^ (boot >> 64) as u64 ^ network ^ user << 32).to_be_bytes()
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TEXT_PREFIX}{}", hex::encode(self.as_bytes()))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({:016x} over {})", self.id(), self.transports())
    }
}

impl FromStr for Address {
    type Err = AddressError;

    /// Reads the text form, in either letter case and whatever white space it has picked up.
    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text: String = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        let digits = text
            .trim_start_matches('\u{feff}')
            .strip_prefix(TEXT_PREFIX)
            .ok_or(AddressError::Syntax)?;
        match hex::decode(digits) {
            Ok(bytes) => Self::from_bytes(&bytes),
            Err(hex::FromHexError::OddLength) => Err(AddressError::Length(digits.len() / 2)),
            Err(_) => Err(AddressError::Syntax),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_form_survives_letter_case_line_ends_and_wrapping() {
        let address = Address::generate().unwrap();
        let text = address.to_string();
        let wrapped = format!("\u{feff}  {}\r\n{}\r\n", &text[..50], &text[50..]);
        for typed in [text.clone(), text.to_uppercase(), wrapped] {
            assert_eq!(typed.parse(), Ok(address));
        }
    }

    #[test]
    fn a_damaged_address_is_refused_with_the_reason() {
        let text = Address::generate().unwrap().to_string();
        assert_eq!(
            text[..text.len() - 2].parse::<Address>(),
            Err(AddressError::Length(Address::LEN - 1))
        );
        assert_eq!(
            text.replacen(":02", ":07", 1).parse::<Address>(),
            Err(AddressError::Version(7))
        );
        assert_eq!("localhost:80".parse::<Address>(), Err(AddressError::Syntax));
        assert_eq!(Address::from_bytes(&[]), Err(AddressError::Length(0)));
    }

    #[test]
    fn debug_output_does_not_give_the_key_away() {
        let address = Address::generate().unwrap();
        assert!(!format!("{address:?}").contains(&format!("{:016x}", address.key())));
    }
}
