//! Room for copies of packets. A worker's channels share it, so an idle one holds none.

use super::{OVERHEAD, WINDOW};
use crate::proto::SMALL;

/// A packet of up to this many bytes is kept in its [`Place`], which then takes two cache lines.
pub(super) const SHORT_PACKET: usize = 96;
const _: () = assert!(OVERHEAD + SMALL <= SHORT_PACKET);

/// A copy of a packet that came early.
pub(super) struct Kept {
    pub room: Box<[u8]>,
    pub len: usize,
}

impl Kept {
    pub fn bytes(&self) -> &[u8] {
        &self.room[..self.len]
    }
}

/// A piece that has not been acknowledged.
pub(super) struct Place {
    pub short: [u8; SHORT_PACKET],
    /// Holds the packet if that is not short.
    pub long: Option<Box<[u8]>>,
    pub len: usize,
    /// How many pieces had been sent when it last left.
    pub stamp: u64,
}

impl Place {
    pub fn packet(&mut self) -> &mut [u8] {
        &mut self.long.as_deref_mut().unwrap_or(&mut self.short)[..self.len]
    }
}

/// A channel's pieces, by their number modulo the window.
pub(super) type Places = [Place; WINDOW];

/// What no channel is using.
pub struct Spares {
    rooms: Vec<Box<[u8]>>,
    places: Vec<Box<Places>>,
    mtu: usize,
    most: usize,
}

impl Spares {
    /// Room for `count` packets of up to `mtu` bytes, and in time for as many channels that have pieces in flight. More is
    /// allocated when needed, and freed after.
    pub fn new(mtu: usize, count: usize) -> Self {
        let (rooms, places) = (vec![vec![0; mtu].into(); count], Vec::with_capacity(count));
        Self { rooms, places, mtu, most: count }
    }

    #[inline]
    pub(super) fn take(&mut self) -> Box<[u8]> {
        self.rooms.pop().unwrap_or_else(|| vec![0; self.mtu].into())
    }

    #[inline]
    pub(super) fn give_back(&mut self, room: Box<[u8]>) {
        if self.rooms.len() < self.most {
            self.rooms.push(room);
        }
    }

    #[inline(never)]
    pub(super) fn take_places(&mut self) -> Box<Places> {
        #[cold]
        fn make() -> Box<Places> {
            Box::new(
                [const { Place { short: [0; SHORT_PACKET], long: None, len: 0, stamp: 0 } };
                    WINDOW],
            )
        }
        self.places.pop().unwrap_or_else(make)
    }

    /// None of them may hold a long packet.
    #[inline]
    pub(super) fn give_back_places(&mut self, places: Box<Places>) {
        if self.places.len() < self.most {
            self.places.push(places);
        }
    }
}
