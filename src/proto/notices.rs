//! How a DC sender proves delivery, with no I/O and no clock.
//!
//! One target serves all of a worker's peers, so its adapter goes on acknowledging the frames of a link that has
//! failed, and the worker drops them. An acknowledgement is therefore half a proof. For the other half each worker
//! keeps a board of [`Notices`] that its peers can read while it is not polling.
//!
//! A worker posts a link's notice *before* it hands over that link's last frames. A sender reads the board *after*
//! its frames have landed. So if it finds no notice, they are all handed over.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, little_endian::U64};

use super::handshake::Tokens;

const PLACES: usize = 255;
/// The most notices that a reader is sure to find. The rest of the places may be rewritten during its read.
const HORIZON: u32 = 224;

/// The tokens of the links that have failed at one worker lately.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Notices {
    count: U64,
    tokens: [U64; PLACES],
}

impl Default for Notices {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl Notices {
    /// Says that a link has failed, by a token that its peer knows.
    pub fn post(&mut self, tokens: Tokens) {
        let token = if tokens.theirs == 0 { tokens.ours } else { tokens.theirs };
        self.tokens[(self.count.get() % PLACES as u64) as usize] = token.into();
        self.count += 1;
    }

    /// How many have ever been posted, modulo 2^32.
    pub fn count(&self) -> u32 {
        self.count.get() as u32
    }

    fn name(&self, link: Tokens) -> bool {
        let tokens = self.tokens.iter().map(|token| token.get());
        tokens.filter(|&token| token != 0).any(|token| token == link.ours || token == link.theirs)
    }
}

/// What a board says of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It stands, and the proof has advanced.
    Standing,
    /// It has failed at the peer's end.
    Failed,
    /// Only the peer can say. Ask it, and pass its answer to [`Proof::handle_standing`].
    Unclear,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    Reading,
    Asking,
}

/// How much of what a link has sent is proven delivered. Counts are of the frames that end a message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Proof {
    proven: u64,
    /// The peer's count of notices when the link was last known to stand.
    standing_at: u32,
    doubted: bool,
    stage: Stage,
}

impl Proof {
    /// One that has proven `count`, when the peer had posted `standing_at` notices.
    pub fn settled(count: u64, standing_at: u32) -> Self {
        Self { proven: count, standing_at, ..Self::default() }
    }

    /// The second argument of [`settled`](Self::settled), if that would make this one again.
    pub fn standing_if_settled(&self, count: u64) -> Option<u32> {
        (self.proven == count && !self.doubted && self.stage == Stage::Idle)
            .then_some(self.standing_at)
    }

    /// How many of the first `acknowledged` are delivered.
    pub fn delivered(&self, acknowledged: u64) -> u64 {
        self.proven.min(acknowledged)
    }

    /// Whether it takes a new read to prove the first `count`.
    pub fn needs_read_for(&self, count: u64) -> bool {
        self.stage == Stage::Idle && self.proven < count
    }

    /// Whether a read is under way. There is at most one.
    pub fn is_reading(&self) -> bool {
        self.stage == Stage::Reading
    }

    /// Trusts no board until the peer has answered. That is for a link which answers its peer's where the two have
    /// had one before: the peer may have paired its link with that one, and refuses this one only when it polls.
    pub fn doubt(&mut self) {
        self.doubted = true;
    }

    /// A read of the peer's board was posted.
    pub fn handle_read_posted(&mut self) {
        self.stage = Stage::Reading;
    }

    /// That read was given up.
    pub fn handle_read_dropped(&mut self) {
        self.stage = Stage::Idle;
    }

    /// That read, which the first `covered` landed before, has brought `board`.
    pub fn handle_read(&mut self, board: &Notices, link: Tokens, covered: u64) -> Verdict {
        self.stage = Stage::Idle;
        if board.name(link) {
            return Verdict::Failed;
        }
        if self.doubted || board.count().wrapping_sub(self.standing_at) > HORIZON {
            self.stage = Stage::Asking;
            return Verdict::Unclear;
        }
        (self.proven, self.standing_at) = (self.proven.max(covered), board.count());
        Verdict::Standing
    }

    /// The peer says that the link stood when it had posted `notices`.
    pub fn handle_standing(&mut self, notices: u32) {
        (self.standing_at, self.doubted) = (notices, false);
        if self.stage == Stage::Asking {
            self.stage = Stage::Idle;
        }
    }

    /// The peer's worker closed while the link stood, so all that its adapter acknowledged is delivered.
    pub fn handle_farewell(&mut self) {
        self.proven = u64::MAX;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINK: Tokens = Tokens { ours: 7, theirs: 9 };

    fn post_others(board: &mut Notices, count: u32) {
        (0..count).for_each(|other| board.post(Tokens { ours: 100 + u64::from(other), theirs: 0 }));
    }

    #[test]
    fn a_link_that_failed_is_never_proven_however_many_fail_after_it() {
        for as_the_peer_has_it in [LINK.reversed(), Tokens { ours: LINK.theirs, theirs: 0 }] {
            let mut board = Notices::default();
            board.post(as_the_peer_has_it);
            for later in 0..3 * PLACES {
                let mut proof = Proof::default();
                let expected = if later < PLACES { Verdict::Failed } else { Verdict::Unclear };
                assert_eq!((proof.handle_read(&board, LINK, 5), proof.delivered(5)), (expected, 0));
                post_others(&mut board, 1);
            }
        }
    }

    #[test]
    fn a_link_that_keeps_reading_needs_no_answer_however_many_others_fail() {
        let (mut board, mut proof) = (Notices::default(), Proof::default());
        for covered in 1..10 {
            post_others(&mut board, HORIZON);
            assert_eq!(proof.handle_read(&board, LINK, covered), Verdict::Standing);
            assert_eq!(proof.delivered(20), covered);
        }
    }

    #[test]
    fn an_unclear_board_is_read_again_only_after_the_peer_has_answered() {
        for (others, doubted) in [(HORIZON + 1, false), (0, true)] {
            let (mut board, mut proof) =
                (Notices::default(), Proof { doubted, ..Proof::default() });
            post_others(&mut board, others);
            assert_eq!(proof.handle_read(&board, LINK, 5), Verdict::Unclear);
            assert!(!proof.needs_read_for(5));
            proof.handle_standing(board.count());
            assert!(proof.needs_read_for(5));
            assert_eq!(proof.handle_read(&board, LINK, 5), Verdict::Standing);
        }
    }
}
