//! XRC domains, and the addresses of the connections in one.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;

use drainline_rdma_core_sys as sys;

use super::{Device, Error, Handle, QpNumber, RcAddress};

/// A set of receivers, any of which the peer of a connection in the same domain can send to. Clones share it.
#[derive(Clone)]
pub struct XrcDomain(Rc<Open>);

/// The fields drop in order, so the domain goes before its context.
struct Open {
    handle: Handle<sys::ibv_xrcd>,
    ops: sys::XrcOps,
    device: Device,
}

/// What one end of an XRC connection must learn of the other. Each direction has its own pair of queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XrcAddress {
    /// The queue that sends.
    pub initiator: RcAddress,
    /// The queue that receives, whose number its [arrivals](crate::mlx5::Arrival) carry.
    pub target: QpNumber,
}

impl XrcDomain {
    /// Opens a domain of its own, or the one that every process on this host gets for the same `file`.
    ///
    /// # Errors
    /// If the library or the device has no XRC.
    pub fn open(device: &Device, file: Option<BorrowedFd<'_>>) -> Result<Self, Error> {
        let refused = |cause| Error::Refused { action: "open an XRC domain", cause };
        // SAFETY: the context is open.
        let ops = unsafe { sys::XrcOps::of(device.context()) }
            .ok_or_else(|| refused(std::io::Error::other("libibverbs has no such call")))?;
        let mut attr = sys::ibv_xrcd_init_attr {
            comp_mask: sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: file.map_or(-1, |file| file.as_raw_fd()),
            oflags: libc::O_CREAT,
        };
        // SAFETY: the context is open, and `device` keeps it so.
        let handle =
            unsafe { Handle::new((ops.open_xrcd)(device.context(), &mut attr), ops.close_xrcd) };
        Ok(Self(Rc::new(Open { handle: handle.map_err(refused)?, ops, device: device.clone() })))
    }

    /// # Panics
    /// If the domain was opened on another device.
    pub(super) fn on(&self, device: &Device) -> (*mut sys::ibv_xrcd, sys::XrcOps) {
        assert!(self.0.device.context() == device.context(), "a domain of another device");
        (self.0.handle.as_ptr(), self.0.ops)
    }
}
