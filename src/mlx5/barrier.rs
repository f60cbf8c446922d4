//! Orders the processor's accesses as the adapter sees them.
//!
//! Rust's fences order only what other processors see, and `fence(SeqCst)` does not flush write
//! combining, so these are instructions. Each is also a compiler barrier, being an `asm!` that may
//! touch memory. docs/mlx5.md compares them with rdma-core's and UCX's.

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86:literal, aarch64: $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name() {
            // SAFETY: a barrier changes no register, flag or memory.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!($x86, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!($arm, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// Between writing a ring entry and the record that counts it, which the adapter may read at
    /// any time. x86 keeps stores to ordinary memory in order.
    before_record, x86_64: "", aarch64: "dmb oshst"
}

barrier! {
    /// Between the record and the doorbell register, which is write-combining and so could pass it.
    /// It also keeps one doorbell ahead of the next.
    before_doorbell, x86_64: "sfence", aarch64: "dsb st"
}

barrier! {
    /// After an 8-byte doorbell, which would otherwise wait in a part-filled combining buffer.
    after_doorbell, x86_64: "sfence", aarch64: "dsb st"
}

barrier! {
    /// After a BlueFlame copy. On x86 whole lines leave unprompted. `hint #6` is DGH, which ends
    /// write gathering, and does nothing on processors without it.
    after_blueflame, x86_64: "", aarch64: "hint #6"
}

barrier! {
    /// Between seeing a completion's owner bit, which the adapter writes last, and reading the rest
    /// or its payload. It also keeps reads of earlier entries ahead of the stores that give those
    /// back. x86 moves nothing ahead of a load.
    after_owner, x86_64: "", aarch64: "dmb oshld"
}

/// Between reading a completion and the record that gives it back. The same barrier serves, since it orders
/// loads before later stores too.
pub(super) use after_owner as after_reading;
