//! The two ways in which the adapter hears of work: records in memory, and its doorbell register.

use std::cell::Cell;

use drainline_mlx5dv_sys::{MLX5_CQ_DOORBELL, MLX5_SEND_WQE_BB as BLOCK, mlx5dv_cq};

use super::barrier;

#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint64x2_t;

/// A big-endian counter in memory, which the adapter reads when it likes.
pub(super) struct Record(*mut u32);

impl Record {
    /// # Safety
    /// `word` must stay valid for writes while the record is used.
    pub(super) unsafe fn new(word: *mut u32) -> Self {
        Self(word)
    }

    #[inline(always)]
    pub(super) fn set(&self, count: u32) {
        // SAFETY: as `new` was promised.
        unsafe { self.0.write_volatile(count.to_be()) };
    }

    /// Announces the ring entries up to `count`, of which the adapter takes 16 bits.
    #[inline(always)]
    pub(super) fn publish(&self, count: u16) {
        barrier::before_record();
        self.set(count.into());
    }
}

/// A doorbell register. Its two buffers are used in turn, and the turn belongs to the register:
/// every ring that shares one must share this.
pub(super) struct Doorbell {
    next: Cell<*mut u8>,
    /// The size of one buffer, or zero for a register without BlueFlame, which has no turns.
    size: usize,
}

impl Doorbell {
    /// # Safety
    /// `register` must be aligned to `2 * size` bytes and to 64, and stay valid for writes of that
    /// many while the doorbell is used. `size` must be zero or a power of two.
    pub(super) unsafe fn new(register: *mut u8, size: usize) -> Self {
        Self { next: Cell::new(register), size }
    }

    pub(super) fn is_at(&self, register: *mut u8) -> bool {
        self.next.get().addr() & !self.size == register.addr()
    }

    /// The longest request, in blocks, that can travel through the register.
    pub(super) fn blueflame_blocks(&self) -> usize {
        self.size / BLOCK
    }

    /// Rings with the first 8 bytes of the newest request. The adapter fetches the rest.
    ///
    /// # Safety
    /// `wqe` must be valid for an aligned read of 8 bytes.
    #[inline(always)]
    pub(super) unsafe fn ring(&self, wqe: *const u8) {
        barrier::before_doorbell();
        // SAFETY: as the callers of this and of `new` promised.
        unsafe { self.take_turn().cast::<u64>().write_volatile(wqe.cast::<u64>().read()) };
        barrier::after_doorbell();
    }

    /// Rings with a whole request, which saves the adapter a read across the bus.
    ///
    /// # Safety
    /// `wqe` must be valid for aligned reads of `blocks` blocks, from 1 to `blueflame_blocks`.
    #[inline(always)]
    pub(super) unsafe fn blueflame(&self, wqe: *const u8, blocks: usize) {
        barrier::before_doorbell();
        let (mut from, mut to) = (wqe.cast::<[Vector; 4]>(), self.take_turn().cast::<Vector>());
        let mut left = blocks;
        loop {
            // SAFETY: as the callers promised. The stores are volatile and separate, so that they
            // stay whole and ascending; `memcpy` would promise neither.
            unsafe {
                for vector in from.read() {
                    to.write_volatile(vector);
                    to = to.add(1);
                }
                from = from.add(1);
            }
            left -= 1;
            if left == 0 {
                break;
            }
        }
        barrier::after_blueflame();
    }

    #[inline(always)]
    fn take_turn(&self) -> *mut u8 {
        self.next.replace(self.next.get().map_addr(|address| address ^ self.size))
    }
}

/// What asks a completion queue for a wake-up.
pub(super) struct Alarm {
    record: Record,
    register: *mut u64,
    queue: u32,
}

impl Alarm {
    /// # Safety
    /// `cq` must be as libmlx5 described a queue that outlives the alarm.
    pub(super) unsafe fn new(cq: &mlx5dv_cq) -> Self {
        // SAFETY: the record has two words, and the page holds the register.
        let (record, register) =
            unsafe { (Record::new(cq.dbrec.add(1)), cq.cq_uar.byte_add(MLX5_CQ_DOORBELL).cast()) };
        Self { record, register, queue: cq.cqn }
    }

    /// Asks for a wake-up at the first completion after the `consumed` that we have read. The adapter ignores
    /// the request unless it counts the `wakeups` so far, which keeps it from repeating one.
    pub(super) fn set(&self, wakeups: u32, consumed: u32) {
        let request = (wakeups & 3) << 28 | consumed & 0xff_ffff;
        self.record.set(request);
        barrier::before_doorbell();
        let word = u64::from(request) << 32 | u64::from(self.queue);
        // SAFETY: as `new` was promised.
        unsafe { self.register.write_volatile(word.to_be()) };
        barrier::after_doorbell();
    }
}
