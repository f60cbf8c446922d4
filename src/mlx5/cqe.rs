//! Parses the 64 bytes of a completion. Any bytes parse, without a panic.

use std::fmt;

use drainline_mlx5dv_sys as dv;

use super::QpNumber;

/// One entry of a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cqe {
    /// A request of ours has ended.
    Send(Outcome),
    /// A receive buffer was used.
    Receive(Receipt),
    /// An entry of a kind that no queue of this module asks for, with its opcode.
    Other(u8),
}

/// An [`Outcome`] that came from the adapter, which is what lets it free room in a ring. Give it to
/// [`SendRing::complete`](super::SendRing::complete).
#[derive(Debug, PartialEq, Eq)]
pub struct Completion(pub(super) Outcome);

impl std::ops::Deref for Completion {
    type Target = Outcome;

    #[inline(always)]
    fn deref(&self) -> &Outcome {
        &self.0
    }
}

/// The end of a request, and of all before it on its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The queue.
    pub qp: QpNumber,
    /// The low 16 bits of the number of the request's first block.
    pub counter: u16,
    /// How the request fared. Earlier ones that had no completion succeeded.
    pub result: Result<(), Fault>,
}

/// The use of one entry of a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The queue pair or DC target that took it.
    pub qp: QpNumber,
    /// The entry's index.
    pub slot: u16,
    /// The word that the sender attached, if any.
    pub immediate: Option<u32>,
    /// Where the bytes are, or why there are none.
    pub result: Result<Placement, Fault>,
}

/// Where the adapter put a message, and its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// In the entry's buffer.
    Buffer(u32),
    /// Over the first 32 bytes of the completion. The buffer is untouched.
    Completion(u32),
    /// In the 64 bytes before the completion, in a 128-byte entry. The buffer is untouched.
    BeforeCompletion(u32),
    /// Wherever the peer's write named.
    Written(u32),
}

/// Why a request or a receive failed. After any fault of a request, its queue flushes the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The cause.
    pub syndrome: u8,
    /// The adapter's own, finer code.
    pub vendor: u8,
}

impl Fault {
    /// The queue had already failed or been stopped. A flushed request may still have arrived.
    pub fn is_flush(self) -> bool {
        self.syndrome == dv::MLX5_CQE_SYNDROME_WR_FLUSH_ERR
    }

    /// The peer never answered.
    pub fn is_unreachable(self) -> bool {
        self.syndrome == dv::MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR
    }

    /// The peer answered, but had no receive posted for as long as we tried.
    pub fn is_not_ready(self) -> bool {
        self.syndrome == dv::MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR
    }

    /// The sender abandoned a message that it will send again. The queue is unharmed.
    pub fn is_aborted(self) -> bool {
        self.syndrome == dv::MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR
    }

    /// The peer refused a remote key, range or kind of access.
    pub fn is_denied(self) -> bool {
        self.syndrome == dv::MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR
    }

    /// The cause in words.
    pub fn cause(self) -> &'static str {
        match self.syndrome {
            dv::MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => "the message is too long for its buffer",
            dv::MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR => "this queue cannot do the request",
            dv::MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => "local memory is not registered for this use",
            dv::MLX5_CQE_SYNDROME_WR_FLUSH_ERR => "the queue had stopped",
            dv::MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => "the peer found the request invalid",
            dv::MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => "the peer denied access to its memory",
            dv::MLX5_CQE_SYNDROME_REMOTE_OP_ERR => "the peer could not carry out the request",
            dv::MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => "the peer is gone or unreachable",
            dv::MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR => "the peer has no receive posted",
            dv::MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR => "the sender abandoned the message",
            _ => "an error of another kind occurred",
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = self.cause();
        write!(f, "{cause} (syndrome {:#04x}, vendor code {:#04x})", self.syndrome, self.vendor)
    }
}

impl std::error::Error for Fault {}

/// The 64 bytes of a completion, with a reader for each field.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a>(pub &'a [u8; 64]);

/// The big-endian integer in one field of an [`Entry`].
macro_rules! field {
    ($entry:expr, $format:ident.$field:ident: $type:ty) => {{
        const AT: usize = std::mem::offset_of!(dv::$format, $field);
        let mut bytes = [0; size_of::<$type>()];
        bytes.copy_from_slice(&$entry.0[AT..AT + size_of::<$type>()]);
        <$type>::from_be_bytes(bytes)
    }};
}

impl Entry<'_> {
    #[inline(always)]
    fn op_own(self) -> u8 {
        field!(self, mlx5_cqe64.op_own: u8)
    }

    #[inline(always)]
    pub fn qp(self) -> QpNumber {
        QpNumber::new(field!(self, mlx5_cqe64.sop_drop_qpn: u32))
    }

    #[inline(always)]
    pub fn counter(self) -> u16 {
        field!(self, mlx5_cqe64.wqe_counter: u16)
    }

    #[inline(always)]
    pub fn immediate(self) -> u32 {
        field!(self, mlx5_cqe64.imm_inval_pkey: u32)
    }

    #[inline(always)]
    fn len(self) -> u32 {
        field!(self, mlx5_cqe64.byte_cnt: u32)
    }

    /// Where the bytes of a send were put.
    #[inline(always)]
    pub fn placement(self) -> Placement {
        if self.op_own() & dv::MLX5_INLINE_SCATTER_32 != 0 {
            Placement::Completion(self.len())
        } else if self.op_own() & dv::MLX5_INLINE_SCATTER_64 != 0 {
            Placement::BeforeCompletion(self.len())
        } else {
            Placement::Buffer(self.len())
        }
    }

    #[inline(always)]
    fn fault(self) -> Fault {
        let syndrome = field!(self, mlx5_err_cqe.syndrome: u8);
        Fault { syndrome, vendor: field!(self, mlx5_err_cqe.vendor_err_synd: u8) }
    }
}

impl Cqe {
    /// Parses a 64-byte entry, or the second half of a 128-byte one. Lengths and indices are
    /// reported as found: whoever uses one must bound it.
    #[inline(always)]
    pub fn parse(entry: &[u8; 64]) -> Self {
        let entry = Entry(entry);
        let (qp, counter, word) = (entry.qp(), entry.counter(), Some(entry.immediate()));
        let completion = |result| Self::Send(Outcome { qp, counter, result });
        let receipt =
            |immediate, result| Self::Receive(Receipt { qp, slot: counter, immediate, result });
        match entry.op_own() >> 4 {
            dv::MLX5_CQE_REQ => completion(Ok(())),
            dv::MLX5_CQE_REQ_ERR => completion(Err(entry.fault())),
            dv::MLX5_CQE_RESP_SEND => receipt(None, Ok(entry.placement())),
            dv::MLX5_CQE_RESP_SEND_IMM => receipt(word, Ok(entry.placement())),
            dv::MLX5_CQE_RESP_WR_IMM => receipt(word, Ok(Placement::Written(entry.len()))),
            dv::MLX5_CQE_RESP_ERR => receipt(None, Err(entry.fault())),
            other => Self::Other(other),
        }
    }
}
